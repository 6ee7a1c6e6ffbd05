"""The manual's Tunix snippet, on a tiny random checkpoint in the format of Qwen 3."""

import dataclasses

import huggingface_hub
import jax
import numpy as np
import optax
import safetensors.numpy
import tokenizers
import transformers
from flax import nnx
from tunix.models.qwen3 import model as qwen3
from tunix.sft import peft_trainer

import sal_optax as sal

from .checks import read_finetuning_snippet

WIDTH, VOCABULARY_SIZE = 32, 48


def write_checkpoint(directory):
    rng = np.random.default_rng(0)
    matrices = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    weights = {f"layers.0.{x}": rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)) for x in matrices}
    norms = {
        "input_layernorm": WIDTH,
        "post_attention_layernorm": WIDTH,
        "self_attn.q_norm": 16,
        "self_attn.k_norm": 16,
    }
    weights |= {f"layers.0.{name}": np.ones(size) for name, size in norms.items()}
    weights |= {
        "norm": np.ones(WIDTH),
        "embed_tokens": rng.normal(0, 0.3, (VOCABULARY_SIZE, WIDTH)),
    }
    arrays = {f"model.{name}.weight": x.astype("f4") for name, x in weights.items()}
    safetensors.numpy.save_file(arrays, directory / "model.safetensors")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY_SIZE)}, "w0")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="w0", eos_token="w1"
    )
    tokenizer.save_pretrained(directory)


def test_peft_trainer_forgets_less_with_the_manuals_snippet(tmp_path, monkeypatch):
    sizes = {
        "num_layers": 1,
        "vocab_size": VOCABULARY_SIZE,
        "embed_dim": WIDTH,
        "hidden_dim": WIDTH,
    }
    sizes |= {"num_heads": 2, "num_kv_heads": 2, "head_dim": 16}
    config = dataclasses.replace(qwen3.ModelConfig.qwen3_0p6b(), **sizes)
    write_checkpoint(tmp_path)
    monkeypatch.setattr(qwen3.ModelConfig, "qwen3_0p6b", lambda: config)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda _: str(tmp_path))
    monkeypatch.chdir(tmp_path)
    lines = [" ".join(f"w{40 + (i + j) % 4}" for j in range(20 + i % 30)) for i in range(1600)]
    (tmp_path / "new.txt").write_text("\n".join(lines))
    names = {}
    exec(read_finetuning_snippet("tunix"), names)

    def make_initial_model():
        adapter, frozen = jax.tree.map(lambda x: x.copy(), (anchor, names["frozen"]))
        return nnx.merge(names["graphdef"], adapter, frozen, copy=True)

    def compute_kl(model):
        batch = names["reference"][0]
        new, old = (
            jax.nn.log_softmax(names["call_model"](x, batch)) for x in (model, make_initial_model())
        )
        return optax.losses.kl_divergence_with_log_targets(new, old).mean(where=batch["input_mask"])

    anchor = nnx.state(names["model"], nnx.LoRAParam)
    anchor = jax.tree.unflatten(
        jax.tree.structure(anchor), jax.tree.leaves(names["trainer"].optimizer.opt_state[0].anchor)
    )
    batches, plain, accumulated = (
        list(names["make_batches"](lines)),
        make_initial_model(),
        make_initial_model(),
    )
    peft_trainer.PeftTrainer(
        plain, optax.adamw(1e-3), peft_trainer.TrainingConfig(eval_every_n_steps=100)
    ).train(batches)
    assert 0 < compute_kl(names["model"]) < compute_kl(plain) / 2
    assert sal.report(names["trainer"].optimizer)["protect_outputs/divergence"] > 0

    config = peft_trainer.TrainingConfig(eval_every_n_steps=100, gradient_accumulation_steps=2)
    peft_trainer.PeftTrainer(accumulated, names["tx"], config).train(batches * 2)
    assert 0 < compute_kl(accumulated) < compute_kl(plain) / 2
