"""OpenAI's image routes over a pipeline. A client of the public API; needs the [serve] extra."""

import importlib.util

from ortdiffusion.errors import SetupError, install_command

if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "python_multipart"))):
    raise SetupError(f"Serving needs FastAPI. Run {install_command('serve')}.")

from ortdiffusion.serve.app import create_app

__all__ = ["create_app"]
