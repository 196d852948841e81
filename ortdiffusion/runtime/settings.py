"""`Settings`: how an image was made, for a program that would draw it again."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from ortdiffusion.runtime.add_on_catalog import AddOnInfo
from ortdiffusion.runtime.catalog import ModelInfo, read_manifest
from ortdiffusion.runtime.generation.foreign_request import fitted_request
from ortdiffusion.runtime.request.inputs import ImageLike, open_image
from ortdiffusion.runtime.request.request import Request
from ortdiffusion.runtime.results.foreign.webui_text import read_parameters, stated_in
from ortdiffusion.runtime.results.metadata import Metadata, read_record
from ortdiffusion.runtime.results.records import Record


@dataclass(frozen=True)
class Settings:
    """Our record of an image, or another program's. It may come from anyone."""

    _record: Record = field(repr=False)
    text: str  # the web UI's text, or "" if the image has none

    @classmethod
    def of_image(cls, image: ImageLike) -> Self:
        """Read a file or a PIL image. One that has no record raises `InputError`."""
        opened = open_image(image)
        return cls(read_record(image, opened), Metadata.of(opened).texts.get("parameters", ""))

    @classmethod
    def of_text(cls, text: str) -> Self:
        """Read the web UI's text: the prompts, and a last line such as `Steps: 20, Seed: 1`."""
        return cls(read_parameters(text), text)

    @property
    def model(self) -> str | None:
        return self._record.model

    @property
    def refiner(self) -> str | None:
        return self._record.refiner

    @property
    def files(self) -> dict[str, Any]:
        """The names of its pictures, LoRAs and add-ons, by their fields. None has been checked."""
        return dict(self._record.files)

    @property
    def stated(self) -> dict[str, str]:
        """What `text` says, under the web UI's own names."""
        return stated_in(self.text) if self.text else {}

    def replaced_exports(self, exports: Iterable[ModelInfo | AddOnInfo]) -> list[str]:
        """Return a message for each of these that has a recorded name, and another fingerprint."""
        return self._record.replaced_exports({each.name: each.fingerprint for each in exports})

    def request_for(
        self, model: ModelInfo, given: Collection[str] = ()
    ) -> tuple[Request, dict[str, Any]]:
        """Return the nearest request on this model, without `files`, and what it can't honour.

        `given` names the pictures that the caller will add, which some settings need.
        """
        request, dropped = fitted_request(self._record, read_manifest(model.folder), given)
        return request, self._record.unhonoured | dropped
