"""The packages of the [export] extra."""

import importlib.util
from collections.abc import Iterable

from ortdiffusion.errors import SetupError, install_command

LIBRARIES = ("torch", "diffusers", "transformers", "accelerate", "onnx", "onnxslim", "gguf")


def require(packages: Iterable[str] = LIBRARIES) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise SetupError(f"This needs {', '.join(missing)}. Run {install_command('export')}.")
