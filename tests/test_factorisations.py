"""The matmul-only factorizations for GPUs, compared with LAPACK on a CPU."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sal_optax as sal
from sal_optax._core import factorisations

SPECTRA = {
    "steep": lambda x: 1e-8**x,
    "even": lambda x: 1 - x,
    "nearly flat": lambda x: 1 + x / 100,
    "singular": lambda x: np.maximum(0.5 - x, 0),
    "one large": lambda x: np.where(x, 1e-4 * x, 1),
    "repeated": lambda x: 1.0 + (x < 1 / 3),
}
SEEDS = st.integers(0, 2**16)
eigh = jax.jit(factorisations.eigh_by_products)
inverse_root = jax.jit(factorisations.inverse_root_by_products)


@pytest.fixture(autouse=True)
def _use_rolled_loops(monkeypatch):
    """A CPU compiles a loop far faster than its unrolled form."""

    def iterate_rolled(count, step_fn, start):
        return jax.lax.fori_loop(0, count, lambda _, value: step_fn(value), start)

    monkeypatch.setattr(factorisations, "_iterate_unrolled", iterate_rolled)


def make_matrices(size, seed):
    """Returns each spectrum in a random basis, and one constant-diagonal matrix; trace is 1."""
    bases = np.linalg.qr(np.random.default_rng(seed).normal(size=(len(SPECTRA), size, size)))[0]
    spectra = np.stack([spectrum(np.linspace(0, 1, size)) for spectrum in SPECTRA.values()])
    stack = np.concatenate([bases * spectra[:, None] @ bases.mT, [np.eye(size) / 10 + 1]])
    return np.float32(stack / np.trace(stack, axis1=1, axis2=2)[:, None, None])


def assert_identity(stack, tolerance):
    np.testing.assert_allclose(stack - np.eye(stack.shape[-1]), 0, atol=tolerance)


def check_eigh(stack):
    values, vectors = map(np.float64, eigh(stack))
    assert_identity(vectors.mT @ vectors, 1e-5)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(stack), atol=1e-4)
    np.testing.assert_allclose(vectors * values[:, None] @ vectors.mT, stack, atol=1e-4)


@pytest.mark.parametrize("size", [2, 5, 16, 40])
@given(seed=SEEDS)
def test_eigenvalues_ascend_and_reconstruct_the_matrix(size, seed):
    check_eigh(make_matrices(size, seed))


def test_iteration_counts_suffice_at_the_maximum_size():
    stack = make_matrices(factorisations._MAX_MATMUL_SIZE, 0)
    check_eigh(stack)
    stack += np.float32(1e-5 * np.eye(stack.shape[-1]))
    root = np.float64(inverse_root(stack))
    assert_identity(root.mT @ stack @ root, 0.01)


def test_zero_and_padded_matrices_have_axis_aligned_eigenvectors():
    values, vectors = eigh(np.float32([np.zeros((3, 3)), np.diag([1, 0, -1])]))
    np.testing.assert_allclose(values, [[0, 0, 0], [-1, 0, 1]], atol=1e-6)
    np.testing.assert_allclose(vectors, [np.eye(3), np.eye(3)[::-1]], atol=1e-6)


@pytest.mark.parametrize("size", [2, 64])
@given(seed=SEEDS, scale=st.sampled_from([1e-12, 1, 1e12]))
def test_inverse_root_whitens_the_matrix(size, seed, scale):
    stack = np.float32(scale * (make_matrices(size, seed) + 1e-5 * np.eye(size)))
    root = np.float64(inverse_root(stack))
    assert_identity(root.mT @ stack @ root, 0.01)


@pytest.mark.parametrize("coupling", [1, 1.000001, 2, np.nan, np.inf])
def test_indefinite_matrix_does_not_affect_the_rest_of_the_batch(coupling):
    root = inverse_root(np.float32([[[1, coupling], [coupling, 1]], 4 * np.eye(2)]))
    assert np.isnan(root[0]).all()
    np.testing.assert_allclose(root[1], np.eye(2) / 2, atol=1e-6)


def test_protect_matches_lapack_with_matmul_factorizations(monkeypatch):
    rng = np.random.default_rng(0)
    params, new_params, grad = ({"kernel": jnp.float32(rng.normal(size=(24, 6)))} for _ in range(3))
    tasks = rng.normal(size=(3, 1, 24, 24)) * 0.6 ** np.arange(24) @ rng.normal(size=(3, 8, 24, 6))

    def compute_update():
        tx = sal.protect(rank=8, detect=False)
        state, update = tx.init(params), jax.jit(tx.update)
        for task in jnp.float32(tasks):
            for task_grad in task:
                _, state = update({"kernel": task_grad}, state, params)
            state = sal.consolidate(state)
        return update(grad, state, new_params)[0]

    by_lapack = compute_update()
    monkeypatch.setattr(
        factorisations, "_dispatch_by_platform", lambda _, by_products, x: by_products(x)
    )
    by_products = compute_update()
    assert not np.array_equal(by_products["kernel"], by_lapack["kernel"])
    chex.assert_trees_all_close(by_products, by_lapack, atol=2e-3)


@pytest.mark.parametrize(("rank", "synchronizes"), [(None, False), (65, True)])
def test_cuda_step_has_no_loop_or_solver_up_to_rank_64(monkeypatch, rank, synchronizes):
    monkeypatch.undo()
    tx = optax.chain(sal.protect(rank=rank), optax.adam(1e-3))
    params = {"kernel": jnp.ones((80, 4)), "bias": jnp.ones(4)}
    traced = jax.jit(tx.update).trace(params, tx.init(params), params)
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert (
        bool(re.search(r"stablehlo\.(while|custom_call|triangular_solve)", program)) == synchronizes
    )
