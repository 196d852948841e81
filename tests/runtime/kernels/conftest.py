import pytest

from ortdiffusion.runtime import kernels
from ortdiffusion.runtime.kernels.modes import INSTRUCTION_SETS


@pytest.fixture(scope="session")
def fastest():
    from tests.support.kernels import require_kernels

    return require_kernels()


@pytest.fixture(
    params=[pytest.param(name, marks=pytest.mark.slow) for name in INSTRUCTION_SETS],
    scope="session",
)
def instructions(request, fastest):
    """Each instruction set that this machine can run. Each takes some seconds to compile."""
    from ortdiffusion.runtime.kernels.loading import runnable

    if INSTRUCTION_SETS[request.param] not in runnable():
        pytest.skip(f"this CPU lacks {request.param}")
    return INSTRUCTION_SETS[request.param]


@pytest.fixture
def afresh():
    """Forget whether the kernels can run, before the test and after it."""
    caches = (kernels._available, kernels._loaded)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()
