import flax.linen as nn
import jax
import numpy as np
import pytest

from sal_optax.bench.models.convolutional import make_patch_conv


@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (1, 2)])
@pytest.mark.parametrize("extent", [7, 8])
def test_patch_convolution_matches_flax(size, stride, extent):
    images = jax.random.normal(jax.random.key(0), (2, extent, extent, 3))
    expected, params = nn.Conv(4, (size, size), stride).init_with_output(jax.random.key(1), images)
    actual = make_patch_conv(4, (size, size), stride).apply(params, images)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
