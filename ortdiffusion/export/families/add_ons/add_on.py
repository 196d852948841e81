"""What a kind of add-on declares about itself. Shared code knows it only through this class."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.options import ExportOptions
from ortdiffusion.export.sources.source import Component
from ortdiffusion.export.sources.weights.checkpoint import Checkpoint
from ortdiffusion.manifest import AddOn


class AddOnSource(ABC):
    class_names: ClassVar[tuple[str, ...]]  # each `_class_name` that its config may have
    # The export options that act on it, out of those that act on only some add-ons.
    own_options: ClassVar[tuple[str, ...]] = ()

    family: str | None  # of the models that it suits
    networks: dict[str, Network]
    stated: AddOn
    downscale = 8  # from the pixels that its graphs take to the latents of `Sizes`
    size = (512, 512)

    @abstractmethod
    def __init__(self, component: Component, options: ExportOptions) -> None: ...

    @classmethod
    @abstractmethod
    def config_of(cls, file: Checkpoint) -> dict[str, Any] | None:
        """Return the config that a single file's tensors imply, or None if it is of another kind.

        It may refuse a file of this kind that can't be exported.
        """
