"""Opening the ControlNets, IP-Adapters and upscaler that a request names."""

from collections.abc import Callable
from pathlib import Path

from ortdiffusion.aliases import RESIZERS
from ortdiffusion.errors import InputError
from ortdiffusion.files import map_files
from ortdiffusion.manifest import ADD_ON_TITLES, AddOnKind
from ortdiffusion.options import ADD_ON_FIELDS
from ortdiffusion.request import Request
from ortdiffusion.runtime.library import read_manifest
from ortdiffusion.runtime.memory import make_room_for
from ortdiffusion.runtime.model import Model, check_runs_here


class AddOns:
    """A request's add-ons. Their graphs stay loaded until another comes without them."""

    def __init__(self, model: Model, find: Callable[[str], Path]) -> None:
        self._model, self._find = model, find
        self.opened: list[Model] = []

    def open(self, name: str, kind: AddOnKind) -> Model:
        """Return an add-on of this kind that suits the pipeline's model and provider."""
        model, folder, title = self._model, self._find(name), ADD_ON_TITLES[kind]
        manifest = read_manifest(folder)
        if manifest.kind != kind:
            raise InputError(
                f"{folder.name} isn't {_with_article(title)}, but {_with_article(manifest.title)}. "
                "`ortdiffusion models` lists each export with its kind."
            )
        if manifest.family not in (None, model.manifest.family):
            raise InputError(
                f"{folder.name} is {_with_article(title)} for the {manifest.family} family, and "
                f"{model.folder.name} is of the {model.manifest.family} family. Use one that was "
                "made for that, or choose another model with -m."
            )
        add_on = Model(folder, manifest, model.pool, owner=model)
        check_runs_here(add_on)
        self.opened.append(add_on)
        return add_on

    def settle(self, may_save_memory: bool) -> None:
        """Unload other requests' add-ons, and turn on low memory if these wouldn't fit."""
        folders = {each.folder for each in self.opened}
        self._model.pool.unload(
            lambda graph: graph.owner is not None and graph.path.parents[1] not in folders
        )
        if may_save_memory:
            make_room_for(self._model, self.opened)


def add_on_names(request: Request) -> list[str]:
    names: list[str] = []
    for field in ADD_ON_FIELDS:
        map_files(getattr(request, field), names.append)
    return [name for name in names if name not in RESIZERS]


def _with_article(title: str) -> str:
    return f"{'an' if title[0].lower() in 'aeiou' else 'a'} {title}"
