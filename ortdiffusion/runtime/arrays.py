"""The array types that pass between graphs."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ortdiffusion.errors import GenerationError

Array: TypeAlias = NDArray[Any]
Tensors: TypeAlias = dict[str, Array]
Values: TypeAlias = dict[str, Any]  # arrays, or ONNX Runtime's buffers on a device


class Pace(NamedTuple):
    """What a step may leave out."""

    guided: bool = True
    may_reuse: bool = False


# The denoiser's output, guidance included, for scaled latents and a timestep.
Predict: TypeAlias = Callable[[Array, float, Pace], Array]


def require_finite(values: Array, stage: str, remedy: str) -> None:
    if not np.isfinite(values).all():
        raise GenerationError(f"The {stage} produced NaN or infinite values. {remedy}")
