"""How far a value has moved, worked out on the device that holds it."""

from typing import Any

import numpy as np

from ortdiffusion.errors import GenerationError, first_line
from ortdiffusion.runtime.engine.binding import Binding, Device, to_host
from ortdiffusion.runtime.engine.session_options import SessionFactory
from ortdiffusion.runtime.providers.selection import onnxruntime, open_session

# A serialised model, of two [a, b, c] floats: ReduceL1(Sub(new, old)) and ReduceL1(old).
_MODEL = bytes.fromhex(
    "08073ac3010a120a036e65770a036f6c6412016422035375620a250a016412056d6f76656422085265647563654c"
    "312a0f0a086b65657064696d731800a001020a260a036f6c64120473697a6522085265647563654c312a0f0a086b"
    "65657064696d731800a001021201645a1c0a036e657712150a130801120f0a031201610a031201620a031201635a"
    "1c0a036f6c6412150a130801120f0a031201610a031201620a03120163620f0a056d6f76656412060a0408011200"
    "620e0a0473697a6512060a040801120042040a00100e"
)


class Distance:
    """Compares features for `--fast`. Fetching them from a card would take 60 MB a step."""

    def __init__(self, factory: SessionFactory) -> None:
        self._factory = factory
        self._binding: Binding | None = None

    def is_near(self, new: Any, old: Any, tolerance: float) -> bool:
        """Tell whether their difference is within this share of `old` (L1 norms)."""
        factory, device = self._factory, self._factory.device
        if device is None or factory.provider.compiles:
            new, old = to_host(new), to_host(old)
            return bool(np.abs(new - old).mean() < tolerance * np.abs(old).mean())
        try:
            self._binding = self._binding or self._open(device)
            moved, size = self._binding.run({"new": new, "old": old}, keep=False)
        except Exception as error:  # ONNX Runtime's exceptions share no base class
            raise GenerationError(
                f"Can't compare two steps' features: {first_line(error)}. Leave out --fast."
            ) from error
        return bool(moved < tolerance * size)

    def release(self) -> None:
        self._binding = None

    def _open(self, device: Device) -> Binding:
        options = onnxruntime().SessionOptions()
        options.intra_op_num_threads = 1
        settings = self._factory.overrides.provider_settings
        return Binding(open_session(_MODEL, self._factory.provider, options, settings), device)
