import numpy as np
import pytest

from ortdiffusion.runtime.sampling.noise import Noise

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1, 2**32 + 5, 2**64 - 1])
@pytest.mark.parametrize("shape", [(1, 4, 64, 64), (1, 4, 5, 7), (17,), (16,), (1, 4, 1, 3), (3,)])
def test_successive_draws_equal_torch(seed, shape):
    generator, noise = torch.Generator().manual_seed(seed), Noise(seed, shape)
    for _ in range(3):
        drawn = noise()
        assert drawn.dtype == np.float32
        np.testing.assert_allclose(drawn, torch.randn(shape, generator=generator), atol=4e-6)
