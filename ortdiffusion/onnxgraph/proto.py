"""onnx's protobuf classes as `pb`, without the rest of that package, and makers of its messages.

Importing onnx takes half a second, nearly all of it for ml_dtypes, which its helpers need.
"""

import importlib.machinery
import importlib.util
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

from ortdiffusion.arrays import Array


def _load_alone(name: str) -> ModuleType:
    """Run one of onnx's modules. If onnx is imported too, protobuf gives both the same classes."""
    package = importlib.util.find_spec("onnx")
    folders = package and package.submodule_search_locations
    spec = importlib.machinery.PathFinder.find_spec(name, folders or [])
    if spec is None or spec.loader is None:  # as in an app that has an importer of its own
        return importlib.import_module(name)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


if TYPE_CHECKING:  # PyInstaller finds the module by this line too
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _load_alone("onnx.onnx_ml_pb2")

__all__ = ["TYPE_NAMES", "make_node", "make_tensor", "make_value", "numpy_type", "onnx_type", "pb"]

# Each element type's name, which is numpy's wherever that has the type.
TYPE_NAMES = {number: name.lower() for name, number in pb.TensorProto.DataType.items()}
TYPE_NAMES |= {pb.TensorProto.FLOAT: "float32", pb.TensorProto.DOUBLE: "float64"}
_TYPE_NUMBERS = {name: number for number, name in TYPE_NAMES.items()}


def numpy_type(dtype: int) -> np.dtype[Any]:
    if dtype == pb.TensorProto.BFLOAT16:
        import ml_dtypes  # noqa: F401 (it adds that name to numpy)
    kind: np.dtype[Any] = np.dtype(TYPE_NAMES[dtype])
    return kind


def onnx_type(array: Array) -> int:
    return int(_TYPE_NUMBERS[array.dtype.name])


def make_tensor(name: str, array: Array) -> pb.TensorProto:
    dtype = onnx_type(array)
    return pb.TensorProto(name=name, data_type=dtype, dims=array.shape, raw_data=array.tobytes())


def make_value(name: str, dtype: int, dimensions: Sequence[int | str] | None) -> pb.ValueInfoProto:
    """Return a tensor's declaration. Without `dimensions`, its rank is unknown."""
    tensor = pb.TypeProto.Tensor(elem_type=dtype)
    if dimensions is not None:
        sizes = ({"dim_param" if isinstance(d, str) else "dim_value": d} for d in dimensions)
        tensor.shape.CopyFrom(pb.TensorShapeProto(dim=list(sizes)))
    return pb.ValueInfoProto(name=name, type=pb.TypeProto(tensor_type=tensor))


def make_node(
    op_type: str, inputs: Sequence[str], name: str, domain: str | None = None, **attributes: Any
) -> pb.NodeProto:
    """Return a node that is named after its one output. An attribute of None is left out."""
    node = pb.NodeProto(op_type=op_type, input=inputs, output=[name], name=name, domain=domain)
    for key, value in sorted(attributes.items()):
        if isinstance(value, int | np.integer):
            node.attribute.add(name=key, type="INT", i=int(value))
        elif isinstance(value, float | np.floating):
            node.attribute.add(name=key, type="FLOAT", f=float(value))
        elif isinstance(value, str):
            node.attribute.add(name=key, type="STRING", s=value.encode())
        elif isinstance(value, pb.GraphProto):
            node.attribute.add(name=key, type="GRAPH", g=value)
        elif value is not None:
            node.attribute.add(name=key, type="INTS", ints=value)
    return node
