"""Searches sentence embeddings with a cascade. Writes family_tree.png.

The first search maximizes the similarity to a target sentence. The second maximizes the scores of
a field whose history contains sentences about food.
"""

import argparse
import functools

import jax
import numpy as np
import optax
import sentences

import sal_optax as sal
from sal_optax import plots

START_SENTENCE = "The compiler reported a syntax error on line twelve."


def run_search(root, measure_fn, steps, texts, vectors):
    cascade = sal.PulseCascade(max_generations=steps)
    state, info = cascade.run(cascade.initiate(root), jax.random.key(0), None, measure_fn, steps)
    best = cascade.emerge(state)
    print(f"  fitness {info.best_fitness[0]:.2f} -> {best.fitness:.2f}", end=" ")
    print(f"in {info.measured.sum()} measurements and {best.generation} generations")
    print(f"  nearest sentence: {texts[np.argmax(vectors @ best.embedding)]}\n")
    return best, info


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="fewer sentences")
    parser.add_argument("--fortunes", default=sentences.FORTUNES, help="directory of fortune files")
    options = parser.parse_args()
    count = 20 if options.short else 80
    food, perl, law = (
        sentences.load_topic(topic, 2 * count, options.fortunes)
        for topic in ("food", "perl", "law")
    )
    texts = [START_SENTENCE, *perl, *law, *food[count:]]  # The nearest-neighbor index for results.
    vectors, history = sentences.embed_texts(texts), sentences.embed_texts(food[:count])
    print(f"Start: {START_SENTENCE}\n")

    def measure_similarity(embedding):
        return (1 + optax.cosine_similarity(embedding, vectors[-1])) / 2, 1.0, 1.0

    print(f"Target: {texts[-1]}")
    _, info = run_search(vectors[0], measure_similarity, 10, texts, vectors)
    ax = plots.family_tree(info)
    ax.set_title("Cascade search for a target sentence")
    ax.figure.savefig("family_tree.png")

    field = sal.EmergenceField(dimensions=384)
    state, _ = field.observe_batch(field.init(), history)
    measure_fn = functools.partial(field.measure, state)
    print("Scored by a field with a history of sentences about food:")
    best, _ = run_search(vectors[0], measure_fn, 30, texts, vectors)
    for name, embedding in (("start", vectors[0]), ("found", best.embedding)):
        reading = measure_fn(embedding)
        print(
            f"  {name}: coherence {reading.coherence:.2f}, novelty {reading.novelty:.2f}, "
            f"resonance {reading.resonance:.2f}, emergent {reading.emergent}"
        )


if __name__ == "__main__":
    main()
