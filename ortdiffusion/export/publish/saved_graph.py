"""`--save-onnx`: one graph and its weights, outside any export folder."""

import shutil
from pathlib import Path

from ortdiffusion.errors import InputError
from ortdiffusion.export.options import PathLike
from ortdiffusion.files import check_writable, written_whole
from ortdiffusion.manifest import DATA_FILE, GRAPH_FILE
from ortdiffusion.onnxgraph.files import OnnxFile
from ortdiffusion.runtime.library import is_export


class SavedGraph:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        if self.path.suffix.lower() != ".onnx":
            raise InputError(f"--save-onnx takes a name that ends in .onnx, unlike {path}.")
        self._data = self.path.with_name(f"{self.path.name}.data")
        # Where the graph is first written and validated, as an export of one part.
        self.export = self.path.with_name(f".{self.path.name}.export")

    def prepare(self, force: bool) -> None:
        check_writable(self.path.parent)
        owner = self.path.resolve().parent.parent
        if is_export(owner) and self.path.exists():
            raise InputError(
                f"{self.path} is a file of the export {owner}. Choose another place, or change "
                "that export with --only, -o and --force."
            )
        for path in (self.path, self._data):
            if path.is_dir() or (path.exists() and not force):
                raise InputError(f"{path} exists. Use another name, or for a file --force.")
        if is_export(self.export):  # from a run that was killed before it delivered
            shutil.rmtree(self.export)

    def deliver(self, part: str) -> Path:
        """Move the part's graph out of the export, and delete the rest."""
        file = OnnxFile.open(self.export / part / GRAPH_FILE)
        for entry in (entry for tensor in file.tensors() for entry in tensor.external_data):
            if entry.key == "location":
                entry.value = self._data.name
        with written_whole(self.path) as output:
            output.write(file.model.SerializeToString())
            if (data := self.export / part / DATA_FILE).exists():
                data.replace(self._data)
        shutil.rmtree(self.export)
        return self.path
