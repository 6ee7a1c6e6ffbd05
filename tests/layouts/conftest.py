import jax
import pytest

collect_ignore = ["packages"]  # each needs its own environment; .ci/packages runs them


@pytest.fixture(params=[False, True], ids=["default_flags", "upgrade_flags"])
def upgrade_flags(request):
    """Runs a test with JAX's upgrade flags off and on."""
    names = ["jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3", "jax_scan3"]
    previous = {name: getattr(jax.config, name) for name in names}
    for name in names:
        jax.config.update(name, request.param)
    yield
    for name, value in previous.items():
        jax.config.update(name, value)
