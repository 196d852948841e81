"""Joining two ONNX models under one `If`, with equal weights stored once."""

from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import helper

from ortdiffusion.errors import ExportError, InputError, first_line
from ortdiffusion.export.merge.branches import WeightStore, as_branch
from ortdiffusion.export.merge.interface import (
    input_defaults,
    joint_functions,
    joint_inputs,
    joint_opsets,
    joint_outputs,
)
from ortdiffusion.export.merge.sides import open_side
from ortdiffusion.export.merge.switches import FlagSwitch, InputSwitch
from ortdiffusion.files import check_writable
from ortdiffusion.version import __version__


def merge(
    first: Path, second: Path, output: Path, force: bool, if_given: str | None = None
) -> Path:
    data_path = output.with_name(f"{output.name}.data")
    check_writable(output.parent)
    sides = [open_side("first", first), open_side("second", second)]
    sources = {path.resolve() for side in sides for path in side.files()}
    for path in (output, data_path):
        if path.resolve() in sources or path.is_dir():
            raise InputError(f"{path} is a folder or one of the graphs' own files. Use another -o.")
        if path.exists() and not force:
            raise InputError(f"{path} exists. Replace it with --force, or use another -o.")
    opsets, inputs, outputs = joint_opsets(sides), joint_inputs(sides), joint_outputs(sides)
    functions = joint_functions(sides)
    switch = FlagSwitch(sides) if if_given is None else InputSwitch(sides, if_given)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".merge-", dir=output.parent) as name:
            work = Path(name)
            with (work / data_path.name).open("wb") as data:
                store = WeightStore(data)
                defaults = input_defaults(sides, [v for v in inputs if v.name != if_given])
                then, other = (as_branch(side, store) for side in switch.sides)
            nodes = switch.nodes(then, other, [value.name for value in outputs])
            initializers = [*store.tensors.values(), *defaults]
            model = helper.make_model(
                helper.make_graph(nodes, "merged", switch.inputs(inputs), outputs, initializers),
                opset_imports=opsets,
                functions=functions,
                ir_version=max(switch.ir_version, *(side.model.ir_version for side in sides)),
                producer_name="ortdiffusion",
                producer_version=__version__,
            )
            (work / output.name).write_bytes(model.SerializeToString())
            if (work / data_path.name).stat().st_size:
                (work / data_path.name).replace(data_path)
            (work / output.name).replace(output)
    except OSError as error:
        raise ExportError(f"Can't write {output}: {first_line(error)}. Check the disk.") from error
    return output
