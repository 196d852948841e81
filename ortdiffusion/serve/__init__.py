"""OpenAI's image routes over a pipeline. A client of the public API; needs the [serve] extra."""

import importlib.util

from ortdiffusion.errors import SetupError

if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "python_multipart"))):
    raise SetupError("Serving needs FastAPI. Install ortdiffusion with its [serve] extra.")

from ortdiffusion.serve.app import create_app

__all__ = ["create_app"]
