import pytest

from ortdiffusion.files import CACHE_VARIABLE
from ortdiffusion.runtime.engine.providers import PROVIDERS


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The provider table, to edit."""
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "cache"))
    rows = dict(PROVIDERS)
    yield PROVIDERS
    PROVIDERS.clear()
    PROVIDERS.update(rows)
