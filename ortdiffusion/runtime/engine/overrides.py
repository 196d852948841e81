"""An application's own options for ONNX Runtime, which win over ours."""

from dataclasses import dataclass, field
from typing import Any

from ortdiffusion.errors import InputError, check_choice
from ortdiffusion.runtime.providers.selection import onnxruntime


@dataclass(frozen=True)
class Overrides:
    provider: dict[str, Any] = field(default_factory=dict)
    # Attributes of ONNX Runtime's `SessionOptions`, or with a dot in the name its config entries.
    session: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.session:
            self.apply(onnxruntime().SessionOptions())

    def apply(self, options: Any) -> None:
        known = [name for name, each in vars(type(options)).items() if isinstance(each, property)]
        for name, value in self.session.items():
            if "." not in str(name):
                check_choice("session option", name, known)
                try:
                    setattr(options, name, value)
                except TypeError:
                    kind = type(getattr(options, name)).__name__
                    raise InputError(f"The session option {name} must be a {kind}.") from None

    @property
    def provider_settings(self) -> dict[str, str]:
        return {name: _spelt(value) for name, value in self.provider.items()}

    @property
    def entries(self) -> dict[str, str]:
        return {name: _spelt(value) for name, value in self.session.items() if "." in name}


def _spelt(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)
