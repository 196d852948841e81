"""A page and three HTTP APIs over pipelines. A client of the public API; needs [serve]."""

import importlib.util

from ortdiffusion.errors import SetupError, install_command

for _name in ("fastapi", "uvicorn", "python_multipart", "prometheus_client"):
    if not importlib.util.find_spec(_name):
        raise SetupError(f"Serving needs {_name}. Run {install_command('serve')}.")

from ortdiffusion.serve.app import create_app  # noqa: E402 (the check comes first)

__all__ = ["create_app"]
