"""onnxslim, on a graph whose weights are inputs: it stays small, however large the model."""

import onnx
import onnxslim

_LARGEST_FOLDED_BYTES = 1 << 20


def slim(model: onnx.ModelProto, keep_shapes: bool) -> onnx.ModelProto:
    slimmed: onnx.ModelProto = onnxslim.slim(
        model,
        size_threshold=_LARGEST_FOLDED_BYTES,
        # It would merge equal constants by value, across types too in some versions.
        skip_optimizations=["weight_tying"],
    )
    # Shape inference renames free dimensions, and those names are part of the format.
    for ours, theirs in zip(model.graph.output, slimmed.graph.output, strict=True):
        theirs.CopyFrom(ours)
    if not keep_shapes:
        del slimmed.graph.value_info[:]
    slimmed.ir_version = model.ir_version
    return slimmed
