"""`sal-optax bench pretrained`, on a tiny GPT-2."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import sal_optax as sal
from sal_optax.bench.cli import main
from sal_optax.bench.data.pretrained_streams import build_gpt2_stream, read_texts
from sal_optax.bench.models import adapters
from sal_optax.bench.pretrained import gpt2
from sal_optax.bench.scenarios.pretrained import add_relative_metrics, summarize_seeds
from sal_optax.bench.training import sequential


@pytest.fixture
def run_pretrained(gpt2_directory):
    def run(line, directory=gpt2_directory):
        paths = f"--language-model {directory} --text {directory}"
        main(f"bench pretrained --steps 30 --tokens 4 --seeds 1 {paths} {line}".split())
        results = json.loads(Path("sal-optax-pretrained.json").read_text())["results"]
        return {row["method"]: row for rows in results["summaries"].values() for row in rows}

    return run


@pytest.fixture
def fake_runs(monkeypatch):
    """Records each run instead of training. Rates above 1 diverge."""
    runs = []

    def train(stream, run, track):
        runs.append(run)
        losses = [np.nan if run.learning_rate > 1 else 1.0] * 2
        scores = dict.fromkeys(["before", "learned", "final", "accuracy"], losses)
        return scores | {"tasks": "ab", "is_new": [False, True], "kl": 0.0}

    monkeypatch.setattr(sequential, "train_sequentially", train)
    return runs


@pytest.fixture(scope="module")
def stream(gpt2_directory):
    return build_gpt2_stream(str(gpt2_directory), gpt2_directory, 4)


def test_baselines_forget_less_than_adam_and_more_than_joint_training(run_pretrained, capsys):
    rates = "adam=0.02 average=0.02 replay=0.02 joint=0.02"
    rows = run_pretrained(f"--method adam average replay joint --rate {rates}")
    assert rows["adam"]["gain"] > 0.5
    assert rows["adam"]["forgetting"] > 0.5
    for baseline in ("average", "replay"):
        assert rows[baseline]["share_of_forgetting"] < 0.8
        assert 0 < rows[baseline]["kl"] < rows["adam"]["kl"]
        assert 0 < rows[baseline]["shortfall"] < rows["adam"]["shortfall"]
    assert "KL" in capsys.readouterr().out


def test_tuning_uses_its_own_seed_and_split_and_is_cached(run_pretrained, fake_runs):
    run_pretrained("--method adam --rate adam=1e9,0.003")
    rows = run_pretrained("--method adam --rate adam=1e9,0.003 --seeds 2")
    expected = [(1000, True), (1000, True), (0, False), (1, False)]
    assert [(run.seed, run.validation) for run in fake_runs] == expected
    assert rows["adam"]["rate"] == 0.003


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("c.txt", "c0", "c1"), ("config.json", "{", '{"layer_norm_epsilon": 1, ')],
)
def test_edited_input_file_is_a_cache_miss(
    run_pretrained, fake_runs, gpt2_directory, name, old, new
):
    directory = shutil.copytree(gpt2_directory, Path("copy"))
    run_pretrained("--method adam", directory)
    (directory / name).write_text((directory / name).read_text().replace(old, new))
    run_pretrained("--method adam", directory)
    assert len(fake_runs) == 2


def test_gain_and_forgetting_are_relative_to_adam():
    def summarize(method, learned, final):
        scores = {"learned": learned, "final": final, "accuracy": [0, 0, 0], "kl": 0}
        scores |= {"tasks": "abc", "is_new": [0, 1, 1], "before": [1, 5, 5]}
        return {"stream": "text", "method": method} | summarize_seeds([scores])

    references = summarize("adam", [1, 1, 1], [3, 3, 1]), summarize("joint", [1, 1, 1], [1, 1, 1])
    row = add_relative_metrics([*references, summarize("protect", [1, 2, 2], [1, 3, 2])])[-1]
    assert (row["share_of_gain"], row["share_of_forgetting"], row["shortfall"]) == (0.75, 0.25, 1)


@pytest.mark.parametrize("parameterization", ["lora", "osf"])
def test_adapter_starts_as_the_checkpoint_and_equals_its_merged_kernel(stream, parameterization):
    rng = np.random.default_rng(0)
    params, frozen = sequential.split_weights(stream, parameterization, rng)
    batch, layer = stream.sample_task(rng, "test", 1, 4), "h_0.mlp.c_fc"
    assert sequential.evaluate_kl(stream, params | frozen, batch) < 1e-6

    grads = {
        name: np.float32(rng.normal(size=x.shape) * (layer in name)) for name, x in params.items()
    }
    updated = frozen | jax.tree.map(np.add, params, adapters.project_osf_gradients(grads, frozen))
    down, gain, up = (updated[f"{layer}.{x}"] for x in ("down.kernel", "gain.scale", "up.kernel"))
    kernel = frozen[f"{layer}.kernel"] + (down * gain) @ up
    merged = stream.weights | {f"{layer}.kernel": kernel}
    log_probs = (sequential.predict_log_probs(stream, x, batch) for x in (updated, merged))
    np.testing.assert_allclose(*log_probs, 1e-3)
    if parameterization == "osf":
        u, s, vt = np.linalg.svd(stream.weights[f"{layer}.kernel"], full_matrices=False)
        np.testing.assert_allclose(u[:, :4].T @ kernel, s[:4, None] * vt[:4], atol=1e-4)
        np.testing.assert_allclose(kernel @ vt[:4].T, u[:, :4] * s[:4], atol=1e-4)


def test_windows_text_reads_the_same_and_other_encodings_raise(run_pretrained, gpt2_directory):
    for path in gpt2_directory.glob("*.txt"):
        Path(path.name).write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert read_texts(Path()) == read_texts(gpt2_directory)
    Path("german.txt").write_bytes("Käse ".encode("cp1252") * 20_000)
    with pytest.raises(SystemExit, match="german text is not UTF-8"):
        run_pretrained("--text .")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--method adam-bn", "adam-bn does not apply to text"),
        ("--rate osf=0.1", "--rate names osf"),
        ("--method adam --strength 3", "settings of protect"),
        ("--tokens 40", "--tokens must be below"),
        ("--page page.md", "excludes --steps"),
    ],
)
def test_option_without_effect_is_rejected(run_pretrained, line, message):
    with pytest.raises(SystemExit, match=message):
        run_pretrained(line)


@pytest.mark.examples
def test_rehearse_and_protect_reduce_the_kl_of_lora(run_pretrained):
    rates = "adam=0.02 rehearse-protect=0.02"
    rows = run_pretrained(f"--stream text-lora --method adam rehearse-protect --rate {rates}")
    assert rows["rehearse-protect"]["kl"] < 0.5 * rows["adam"]["kl"]


@pytest.mark.examples
def test_gpt2_module_supports_calibrated_finetuning(gpt2_directory):
    model, weights, encode = gpt2.load(str(gpt2_directory))
    params = {name: x for name, x in weights.items() if name.endswith("kernel")}
    frozen = {name: x for name, x in weights.items() if name not in params}

    def loss_fn(params, tokens, frozen):
        logits, _ = gpt2.run(model, params | frozen, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    first = encode(gpt2.END_OF_TEXT)[0]
    samples = gpt2.sample(model, weights, jax.random.key(0), first, 120, 33).reshape(30, 4, 33)
    layouts = sal.trace_layouts(loss_fn, params, samples[0], frozen)
    tx = optax.chain(sal.protect(dimension_numbers=layouts), optax.adam(1e-4))
    opt_state = sal.calibrate(tx, tx.init(params), params, samples, loss_fn=loss_fn, frozen=frozen)
    tokens = np.array([encode("german0 german1 " * 16)])
    grads = jax.grad(loss_fn)(params, tokens, frozen)
    updated = optax.apply_updates(params, jax.jit(tx.update)(grads, opt_state, params)[0])
    assert loss_fn(updated, tokens, frozen) < loss_fn(params, tokens, frozen)
    assert sal.report(opt_state)["protect/consolidations"] == 1
