import gzip
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from sal_optax.bench.data import fashion
from sal_optax.bench.scenarios.forgetting import jobs
from sal_optax.bench.training.continual import RunResult


def encode_idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


@pytest.fixture(autouse=True)
def isolate_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(fashion, "DOWNLOAD_URL", "unset://")
    monkeypatch.chdir(tmp_path)


class FakeTrainer:
    """Replaces `train_on_stream`. The normalised variant at strength 10 scores best."""

    def __init__(self):
        self.trials, self.interrupt_index = [], None

    def __call__(self, method, config, stream, task_lengths, trials, **options):
        if len(self.trials) == self.interrupt_index:
            self.interrupt_index = None
            raise KeyboardInterrupt
        ((seed, strength),) = trials
        self.trials.append((method.variant, seed, strength))
        self.config = config
        score = 50 + seed % 10 + 20 * (method.variant == "normalised")
        score += 30 * method.detects_boundaries
        score -= 5 * abs(np.log10(strength) - 1) if method.is_tuned else 0
        scores = np.full(len(task_lengths), score, np.float32)
        return [RunResult(scores, scores, [], 1.0, [0, 1], {0: [score, score]})]


@pytest.fixture
def trainer(monkeypatch):
    monkeypatch.setattr(jobs, "train_on_stream", FakeTrainer())
    return jobs.train_on_stream


@pytest.fixture(scope="session")
def images():
    """Ten noisy 8 x 8 templates, which a model learns in a few dozen steps."""
    rng = np.random.default_rng(0)
    templates = 200 * (rng.random((10, 8, 8)) < 0.4)

    def make_split(size):
        labels = rng.permutation(np.arange(size) % 10).astype(np.uint8)
        return (templates[labels] + rng.integers(0, 50, (size, 8, 8))).astype(np.uint8), labels

    return fashion.Images(*make_split(600), *make_split(100))


@pytest.fixture
def image_directory(tmp_path, images):
    path = tmp_path / "images"
    path.mkdir()
    for name, array in zip(fashion.CHECKSUMS, images, strict=True):
        (path / name).write_bytes(gzip.compress(encode_idx(array)))
    return path


@pytest.fixture(scope="session")
def gpt2_directory(tmp_path_factory):
    """A tiny checkpoint in Hugging Face's format, and four texts with disjoint vocabularies."""
    directory, rng, width = tmp_path_factory.mktemp("gpt2"), np.random.default_rng(0), 8
    words = {
        task: [f"{task}{i}" for i in range(4)] for task in ("english", "german", "python", "c")
    }
    vocabulary = ["<|endoftext|>", *(word for group in words.values() for word in group)]
    config = {"vocab_size": len(vocabulary), "n_positions": 40, "n_embd": width}
    (directory / "config.json").write_text(json.dumps(config | {"n_head": 2, "n_layer": 1}))
    weights = {"wte.weight": rng.normal(size=(len(vocabulary), width)) / 2}
    weights["wpe.weight"] = np.zeros((40, width))
    layers = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    for layer, shape in zip(layers, [(1, 3), (1, 1), (1, 4), (4, 1)], strict=True):
        weights[f"h.0.{layer}.weight"] = 0.1 * rng.normal(size=np.multiply(shape, width))
        weights[f"h.0.{layer}.bias"] = np.zeros(shape[1] * width)
    for layer in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        weights |= {f"{layer}.weight": np.ones(width), f"{layer}.bias": np.zeros(width)}
    stored = {f"transformer.{name}": np.float16(weight) for name, weight in weights.items()}
    save_file(stored, directory / "model.safetensors")
    model = {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(vocabulary)}}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "WhitespaceSplit"}}
    tokenizer["model"] = model | {"unk_token": vocabulary[0]}
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))
    for task, group in words.items():
        (directory / f"{task}.txt").write_text("\n".join(rng.choice(group, 30_000)))
    return directory
