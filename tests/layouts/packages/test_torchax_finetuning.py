"""The manual's torchax snippet, on the real Pythia-14M with fewer samples and steps."""

from pathlib import Path

import jax
import numpy as np

import sal_optax as sal

from .checks import read_finetuning_snippet


def test_snippet_learns_the_text_and_reports_its_divergence(tmp_path, monkeypatch):
    snippet = (
        read_finetuning_snippet("torchax")
        .replace("(256, 1)", "(32, 1)")
        .replace("(200, 8", "(12, 8")
    )
    monkeypatch.chdir(tmp_path)
    Path("new.txt").write_text("Vergessen ist kein Fortschritt, sagte die Eule. " * 50)
    names = {}
    exec(snippet, names)
    tokens, state = names["text"][np.arange(65)[None]], names["opt_state"][0]
    compute_loss = jax.jit(names["loss_fn"])
    assert compute_loss(names["params"], tokens) < compute_loss(state.anchor, tokens) / 2
    assert 0 < sal.report(state)["protect_outputs/divergence"] < 1
