"""The Kronecker factors and the divergences, against dense linear algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sal_optax.curvature import kronecker, subspace_iteration
from sal_optax.outputs.divergences import DIVERGENCES

from .problems import draw_normal

ROW_COUNT, COLUMN_COUNT = 6, 5


def make_factor(seed, size, rank):
    """Returns a factor and its dense matrix."""
    values = np.sort(np.exp(draw_normal(seed, size)))[::-1]
    if not rank:
        return kronecker.Factor(None, None, values[None]), np.diag(values)
    vectors = np.linalg.qr(draw_normal(seed, size, size))[0]
    values[rank:] = values[-1]
    factor = kronecker.Factor(vectors[None, :, :rank], values[None, None, :rank], values[None, -1:])
    return factor, vectors * values @ vectors.T


@given(st.integers(0, 1000), st.sampled_from([0, 2, ROW_COUNT]), st.sampled_from([0, 3]))
def test_spectral_functions_equal_the_dense_kronecker_product(seed, left_rank, right_rank):
    left, dense_left = make_factor(seed, ROW_COUNT, left_rank)
    right, dense_right = make_factor(seed + 1, COLUMN_COUNT, right_rank)
    curvature = kronecker.Curvature(np.full((1, 1, 1), 3, "f4"), left, right)
    dense, x = np.kron(dense_left, dense_right), draw_normal(seed, 1, ROW_COUNT, COLUMN_COUNT)
    solved = jax.jit(kronecker.apply_spectral_function, static_argnums=0)(invert, curvature, x)
    expected = np.linalg.solve(np.eye(x.size) + dense, x.ravel())
    np.testing.assert_allclose(solved.ravel(), expected, atol=1e-4)
    quadratic = jax.jit(kronecker.compute_quadratic_form)(curvature, x)
    assert quadratic == pytest.approx(3 * x.ravel() @ dense @ x.ravel(), rel=1e-3)


def invert(eigenvalues):
    return 1 / (1 + eigenvalues)


@jax.jit
def estimate_curvature(samples):
    factorization = kronecker.Factorization((40, 3), (), ((0,), (1,)), (4, 3))
    probes = subspace_iteration.make_initial_probes(kronecker.make_zero_curvature(factorization))
    for _ in range(2):
        sketches = jax.vmap(subspace_iteration.sketch_gradient, (0, None))(samples, probes)
        sketches = jax.tree.map(lambda x: x.mean(0), sketches)
        (curvature,) = subspace_iteration.decompose_sketches(
            {"w": sketches}, {"w": probes}
        ).values()
        probes = curvature.left.eigenvectors, curvature.right.eigenvectors
    return curvature, sketches, subspace_iteration.sketch_curvature(curvature, probes), probes


@pytest.mark.parametrize("scale", [1e-10, 1.0, 1e10])
def test_subspace_iteration_finds_the_leading_eigenvalues(scale):
    deviations = np.array([100, 10, *[0.1] * 38], "f4")
    samples = draw_normal(0, 200, 1, 40, 3) * deviations[:, None]
    curvature, *_ = estimate_curvature(scale * samples)
    expected = np.linalg.eigvalsh(np.einsum("slic,sljc->ij", samples, samples))[::-1]
    np.testing.assert_allclose(
        curvature.left.eigenvalues[0, 0, :2], expected[:2] / expected.mean(), rtol=0.01
    )
    assert curvature.mean_eigenvalue.item() == pytest.approx(
        scale**2 * np.mean(samples**2), rel=1e-3, abs=0
    )


def test_sketch_of_an_estimate_equals_the_sketch_of_its_samples():
    samples = draw_normal(0, 200, 1, 40, 3)
    _, _, (_, right), probes = estimate_curvature(samples)
    expected = np.einsum("slri,slrj->lij", samples, samples) / 200 @ probes[1]
    np.testing.assert_allclose(right.product, expected, atol=1e-2)


def test_zero_gradients_give_zero_curvature():
    curvature, *_ = estimate_curvature(np.zeros((200, 1, 40, 3), "f4"))
    assert all(np.all(np.isfinite(x)) for x in jax.tree.leaves(curvature))
    assert not np.any(curvature.mean_eigenvalue)


@pytest.mark.parametrize("name", DIVERGENCES)
def test_cotangent_covariance_equals_the_hessian(name):
    divergence, outputs = DIVERGENCES[name], draw_normal(0, 2, 4)
    mask = np.ones(outputs.shape[: 2 - divergence.feature_ndim], bool)
    targets = divergence.encode_targets((outputs,), jax.random.key(0))
    hessian = jax.jit(jax.hessian(lambda x: divergence.compute_mean((x,), targets, mask)))(outputs)
    sample = jax.vmap(lambda key: divergence.sample_cotangent((outputs,), mask, key)[0].ravel())
    samples = jax.jit(sample)(jax.random.split(jax.random.key(1), 20_000))
    np.testing.assert_allclose(
        samples.T @ samples / 20_000, hessian.reshape(8, 8), atol=0.03 * np.abs(hessian).max()
    )


def test_sparse_targets_estimate_the_exact_kl_over_a_large_vocabulary():
    logits = 2 * draw_normal(0, 512, 2000)
    # Mass moves into the tail, which a truncated distribution would miss.
    drifted = logits + np.where(logits < -2, 7, 0).astype("f4") + draw_normal(1, 512, 2000) / 3

    @jax.jit
    def compute_estimates():
        targets = DIVERGENCES["kl"].encode_targets((logits,), jax.random.key(0))
        means = [
            DIVERGENCES["kl"].compute_mean((x,), targets, jnp.ones(512, bool))
            for x in (logits, drifted)
        ]
        exact = optax.losses.kl_divergence_with_log_targets(
            *map(jax.nn.log_softmax, (drifted, logits))
        )
        return *means, exact.mean()

    unchanged, estimate, exact = compute_estimates()
    assert abs(unchanged) < 1e-5
    assert estimate == pytest.approx(float(exact), rel=0.02)
