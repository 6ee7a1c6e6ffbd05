import functools

import jax
import numpy as np
import optax
import pytest

import sal_optax as sal


@functools.partial(jax.jit, static_argnums=(0, 1))
def scan_updates(factory, static_settings, numeric_settings, grads, params, extra_args):
    tx = optax.with_extra_args_support(factory(**dict(static_settings), **numeric_settings))

    def step(state, inputs):
        step_grads, step_params, step_extra_args = inputs
        updates, state = tx.update(step_grads, state, step_params, **step_extra_args)
        return state, (updates, sal.report(state))

    state = tx.init(jax.tree.map(lambda x: x[0], grads))
    state, (updates, history) = jax.lax.scan(step, state, (grads, params, extra_args))
    return updates, history, state


@pytest.fixture(scope="session")
def run_stage():
    """Runs `factory(**settings)` on stacked inputs. Returns updates, reports and the last state.

    Numeric settings are traced, so tests that differ only in them share one compilation.
    """

    def run(factory, grads, params=None, extra_args=None, **settings):
        numeric = {
            name: float(value)
            for name, value in settings.items()
            if type(value) in (int, float) and name != "hidden_size"
        }
        static = tuple(sorted(item for item in settings.items() if item[0] not in numeric))
        outputs = scan_updates(factory, static, numeric, grads, params, extra_args or {})
        return jax.device_get(outputs)

    return run


@pytest.fixture(scope="session")
def trajectory():
    """Gradients and parameters of two tensors over 60 steps, with stable and volatile phases."""
    rng = np.random.default_rng(0)
    grads, params = {}, {}
    for name, size, step_size, growth in (("a", 3, 3e-5, 1e4), ("b", 17, 0.3, 1)):
        amplitude = np.exp(np.sin(np.arange(60) / 4 + size))[:, None]
        grads[name] = np.float32(amplitude * (rng.normal(size=(60, size)) + 3 * (name == "a")))
        scale = step_size * amplitude * np.geomspace(1, growth, 60)[:, None]
        changes = scale * rng.normal(size=(60, size))
        params[name] = np.float32(rng.normal(size=size) + np.cumsum(changes, axis=0))
    grads["b"] = np.float32((grads["b"] + 2) * (-1) ** np.arange(60)[:, None])
    return grads, params
