"""Reading and writing ONNX files, without holding more of their weights than is needed."""

import copy
import json
import math
import mmap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from ortdiffusion.arrays import Array
from ortdiffusion.errors import InputError, ModelError, first_line
from ortdiffusion.onnxgraph import SITES_KEY, STANDARD_DOMAINS, Site, reading
from ortdiffusion.onnxgraph.builder import Weight, make_tensor, numpy_type, pb
from ortdiffusion.onnxgraph.wiring import all_nodes, assign, subgraphs

PROTOBUF_LIMIT = 2**31 - 2**24  # less 16 MB for the nodes
# ONNX Runtime maps large tensors straight from the file, which Windows allows at these offsets.
_LARGE_TENSOR, _LARGE_ALIGNMENT, _SMALL_ALIGNMENT = 1 << 20, 1 << 16, 64
_LARGEST_PARSED_BYTES = 4096  # of a tensor inside a graph's file
_TO_TENSORS = ("graph", "initializer", "node", "attribute", "t", "g", "graphs")  # fields' names
_UNREAD = "ortdiffusion.unread"  # in a tensor's `external_data`: where its values' field lies
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


@dataclass(frozen=True)
class OnnxFile:
    """A model and its path. External data is read only on request."""

    path: Path
    model: pb.ModelProto

    @classmethod
    def without_weights(cls, path: Path) -> Self:
        """Parse a file, but for the large tensors inside it. Use it through `reading`."""
        model = pb.ModelProto()
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            _parse_around_weights(model, data, 0, len(data))
        if not model.graph.output:
            raise ValueError("it has no outputs")
        return cls(path, model)

    @staticmethod
    def open(path: Path) -> "OnnxFile":
        """Read a whole file, and check that its weights can be copied to another."""
        with reading(path) as file:
            if any(graph.sparse_initializer for graph in file.graphs()):
                raise InputError(f"{path} has sparse weights. Make them dense.")
            for data in file.files():
                if not data.is_file():
                    raise InputError(
                        f"{path} keeps its weights in {data}, which is missing. Restore it."
                    )
            file.read_inline_weights()
            return file

    @property
    def inputs(self) -> dict[str, pb.ValueInfoProto]:
        graph = self.model.graph
        # Before IR version 4, every weight had to be listed as an input.
        weights = {t.name for t in graph.initializer} if self.model.ir_version < 4 else set()
        return {value.name: value for value in graph.input if value.name not in weights}

    @property
    def opset(self) -> int:
        """The version of the standard operators, or 0 if it imports none."""
        imports = self.model.opset_import
        return max((o.version for o in imports if o.domain in STANDARD_DOMAINS), default=0)

    def nodes(self) -> Iterator[pb.NodeProto]:
        return all_nodes(self.model.graph.node)

    def graphs(self) -> list[pb.GraphProto]:
        return [self.model.graph, *(graph for node in self.nodes() for graph in subgraphs(node))]

    def tensors(self) -> Iterator[pb.TensorProto]:
        for graph in self.graphs():
            yield from graph.initializer
            yield from (a.t for node in graph.node for a in node.attribute if a.HasField("t"))

    def files(self) -> set[Path]:
        entries = (entry for tensor in self.tensors() for entry in tensor.external_data)
        return {self.path, *(self.path.parent / e.value for e in entries if e.key == "location")}

    def sites(self) -> list[Site]:
        for entry in self.model.metadata_props:
            if entry.key == SITES_KEY:
                return [Site(**fields) for fields in json.loads(entry.value)]
        raise ModelError(
            f"{self.path} can't take a LoRA, an embedding, a ControlNet or an IP-Adapter. Export "
            "the model again with ortdiffusion, without --no-external-data, and don't `replace` "
            "that graph."
        )

    def weights(self) -> dict[str, Weight]:
        """Return the initializers of an export's graph, each of which is read when it is loaded."""
        return {
            tensor.name: Weight(tuple(tensor.dims), tensor.data_type, partial(self._array, tensor))
            for tensor in self.model.graph.initializer
        }

    def loaded(self, tensor: pb.TensorProto) -> pb.TensorProto:
        """Return a tensor with its external data, if it has any, inside."""
        import onnx

        if not is_external(tensor):
            return tensor
        whole = copy.deepcopy(tensor)
        try:
            onnx.external_data_helper.load_external_data_for_tensor(whole, str(self.path.parent))
        except (onnx.checker.ValidationError, ValueError) as error:
            raise InputError(
                f"Can't read the weights of {self.path}: {first_line(error)}. "
                "Restore its data file."
            ) from error
        whole.data_location = pb.TensorProto.DEFAULT
        del whole.external_data[:]
        return whole

    def read_inline_weights(self) -> None:
        """Read the tensors that `without_weights` left in the file, if the model still has them."""
        for tensor in self.tensors():
            self._read_inline(tensor)

    def serialised(self) -> bytes:
        """Return the model's bytes, less its sites, which name the values of an unchanged graph."""
        self.read_inline_weights()
        metadata = self.model.metadata_props
        assign(metadata, (entry for entry in metadata if entry.key != SITES_KEY))
        return bytes(self.model.SerializeToString())

    def _read_inline(self, tensor: pb.TensorProto) -> pb.TensorProto:
        if not is_external(tensor):
            for span in [entry.value for entry in tensor.external_data if entry.key == _UNREAD]:
                start, stop = map(int, span.split())
                with self.path.open("rb") as file:
                    file.seek(start)
                    tensor.MergeFromString(file.read(stop - start))
            del tensor.external_data[:]
        return tensor

    def _array(self, tensor: pb.TensorProto) -> Array:
        dtype, shape = numpy_type(tensor.data_type), tuple(tensor.dims)
        if not is_external(tensor):
            data = self._read_inline(copy.deepcopy(tensor)).raw_data
            return np.frombuffer(data, dtype).reshape(shape)
        # Not by onnx's loader, which refuses the linked files that exports may share.
        place = {entry.key: entry.value for entry in tensor.external_data}
        path, offset = self.path.with_name(place["location"]), int(place.get("offset", 0))
        return np.fromfile(path, dtype, math.prod(shape), offset=offset).reshape(shape)


def is_external(tensor: pb.TensorProto) -> bool:
    return bool(tensor.data_location == pb.TensorProto.EXTERNAL)


def append_tensor(
    file: BinaryIO, name: str, dtype: int, shape: Iterable[int], data: bytes | memoryview
) -> pb.TensorProto:
    """Add the data to an external data file, and return an initializer that points there."""
    alignment = _LARGE_ALIGNMENT if len(data) >= _LARGE_TENSOR else _SMALL_ALIGNMENT
    file.write(bytes(-file.tell() % alignment))
    tensor = pb.TensorProto(name=name, data_type=dtype, dims=shape, data_location="EXTERNAL")
    place = {"location": Path(file.name).name, "offset": file.tell(), "length": len(data)}
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
    file.write(data)
    return tensor


def store_weights(weights: dict[str, Weight], data_path: Path | None) -> list[pb.TensorProto]:
    """Return initializers that point into a new data file, or with no path hold their bytes."""
    if data_path is None:
        return [make_tensor(name, _load(name, w)) for name, w in weights.items()]
    with data_path.open("wb") as file:
        return [
            append_tensor(file, name, w.dtype, w.shape, _load(name, w).ravel().view(np.uint8).data)
            for name, w in weights.items()
        ]


def write_graph(model: pb.ModelProto, initializers: list[pb.TensorProto], path: Path) -> None:
    """Turn the inputs that stood for weights into those initializers, and save."""
    graph, names = model.graph, {tensor.name for tensor in initializers}
    declared = {value.name for value in graph.input}
    assign(graph.input, (value for value in graph.input if value.name not in names))
    graph.initializer.extend(tensor for tensor in initializers if tensor.name in declared)
    path.write_bytes(model.SerializeToString())


def _load(name: str, weight: Weight) -> Array:
    values = np.asarray(weight.load(), order="C")
    if not np.isfinite(values).all():
        raise ModelError(f"The weight {name} holds NaN or infinite values. Get the model again.")
    return values


def _parse_around_weights(message: Any, data: mmap.mmap, start: int, stop: int) -> None:
    """Parse `data[start:stop]` into a message, noting where large tensors' values lie instead.

    protobuf copies all that it parses, and can't step over a field. So it is given the rest.
    """
    parsed = at = start
    while at < stop:
        number, body, end = _field_at(data, at, stop)
        field = end - at > _LARGEST_PARSED_BYTES and message.DESCRIPTOR.fields_by_number.get(number)
        if field and (field.name in _TO_TENSORS or field.name.endswith("_data")):
            message.MergeFromString(data[parsed:at])
            parsed = end
            if isinstance(message, pb.TensorProto):
                message.external_data.add(key=_UNREAD, value=f"{at} {end}")
            else:
                inner = getattr(message, field.name)
                inner = inner.add() if hasattr(inner, "add") else inner  # a repeated field's next
                _parse_around_weights(inner, data, body, end)
        at = end
    message.MergeFromString(data[parsed:stop])


def _field_at(data: mmap.mmap, at: int, stop: int) -> tuple[int, int, int]:
    """Return the number of the field that starts here, and where its value starts and ends."""
    key, body = _varint_at(data, at)
    number, wire_type = divmod(key, 8)
    if not number or wire_type not in (_VARINT, _SIZED, *_FIXED_SIZES):
        raise ValueError("it is damaged")
    if wire_type == _SIZED:
        size, body = _varint_at(data, body)
    else:
        size = _FIXED_SIZES.get(wire_type) or _varint_at(data, body)[1] - body
    if body + size > stop:
        raise ValueError("it is cut short")
    return number, body, body + size


def _varint_at(data: mmap.mmap, at: int) -> tuple[int, int]:
    """Return the number that starts here, and where it ends."""
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    raise ValueError("it is cut short")
