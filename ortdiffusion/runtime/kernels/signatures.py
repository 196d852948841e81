"""The operators that ONNX Runtime runs, and the functions of its C API that they call.

No export holds these operators. `fusion` makes them as a graph loads, so they may change freely.
"""

from enum import IntEnum

DOMAIN = "ortdiffusion.fused"
API_VERSION = 18  # whose table of functions later versions only add to
# Each function's place in that table.
API = {
    "CreateStatus": 0,
    "CreateCustomOpDomain": 26,
    "CustomOpDomain_Add": 27,
    "AddCustomOpDomain": 28,
    "GetTensorMutableData": 51,
    "GetTensorElementType": 60,
    "GetDimensionsCount": 61,
    "GetDimensions": 62,
    "GetTensorTypeAndShape": 65,
    "KernelInfoGetAttribute_float": 85,
    "KernelInfoGetAttribute_int64": 86,
    "KernelContext_GetInputCount": 88,
    "KernelContext_GetInput": 90,
    "KernelContext_GetOutput": 91,
    "ReleaseStatus": 93,
    "ReleaseTensorTypeAndShapeInfo": 99,
    "CopyKernelInfo": 217,
    "ReleaseKernelInfo": 218,
    "KernelContext_ParallelFor": 274,
}
API_SYMBOL = "ortdiffusion_{}"  # by which compiled code calls each of them


class LayerInput(IntEnum):
    """The inputs of `Layer`, all optional but the first. Maps have their channels last.

    `z = silu(norm(concat(x, ..., x5)) * factor + term)`
    `y = rectified(product(z) * activation(gate's product(z)) * multiplier + addend + addend2)`

    Without a gate, the activation applies to the product. Without a weight, `z` is the result.
    """

    X = 0
    X2 = 1
    X3 = 2
    X4 = 3
    X5 = 4
    GAIN = 5  # of the norm
    SHIFT = 6
    MOMENTS = 7  # of x, from the layer that made it
    MOMENTS2 = 8
    FACTOR = 9
    TERM = 10
    BALANCE = 11  # multiplies each input channel of a rounded product
    WEIGHT = 12
    BIAS = 13
    WEIGHT_STEPS = 14  # in int8: each output's step size
    WEIGHT_SUMS = 15  # in packed int8: the sum of each tap's levels, for each output
    WEIGHT_SCALES = 16  # of a matrix's blocks
    GATE_WEIGHT = 17
    GATE_BIAS = 18
    GATE_STEPS = 19
    GATE_SUMS = 20
    GATE_SCALES = 21
    MULTIPLIER = 22
    ADDEND = 23
    ADDEND2 = 24
    SLOPES = 25  # of the rectifier, below zero
    SIDES = 26  # to upsample to, before the product


MOST_MAPS = LayerInput.X5 + 1  # as many as a dense block of ESRGAN joins


class Activation(IntEnum):
    NONE = 0
    GELU = 1
    TANH_GELU = 2
    SILU = 3


class AttentionInput(IntEnum):
    """The inputs of `Attention`. Queries and keys may each come with the rest of `RotaryNorm`'s."""

    QUERIES = 0
    QUERY_GAIN = 1
    QUERY_COS = 2
    QUERY_SIN = 3
    KEYS = 4
    KEY_GAIN = 5
    KEY_COS = 6
    KEY_SIN = 7
    VALUES = 8
    BIAS = 9


class Output(IntEnum):
    Y = 0
    WORKSPACE = 1  # an output, so that ONNX Runtime's arena provides it
    MOMENTS = 2


# The attributes of `Layer`, with their values when nothing is fused. A norm is a group norm, or a
# layer norm if `groups` is 0. Every operator also has `threads`, the most that may work at once.
LAYER_ATTRIBUTES = {
    "channels": 0,
    "kernel": 1,
    "stride": 1,
    "pad_before": 0,
    "pad_after": 0,
    "groups": 0,
    "epsilon": 1.0,
    "rms": 0,  # whether a layer norm leaves the mean
    "silu": 0,
    "first": 0,  # of a matrix's outputs
    "gate_first": 0,
    "activation": 0,
    "keeps_moments": 0,
    "reserve": 0,  # further bytes of workspace for each pixel, which are never touched
}
MOST_RESERVED = 1 << 20
# `RotaryNorm` takes tokens, a gain, cosines and sines. `Attention` also has its attributes, and
# `num_heads` and `format`.
ROTARY_ATTRIBUTES = {"epsilon": 1.0, "interleaved": 0}
# The number of each one's inputs, and its outputs.
OPERATORS = {
    "Layer": (len(LayerInput), len(Output)),
    "Attention": (len(AttentionInput), 2),
    "RotaryNorm": (4, 2),
}

# The fields of ONNX Runtime's `OrtCustomOp`, in their order.
OPERATOR_FIELDS = (
    *("version", "CreateKernel", "GetName", "GetExecutionProviderType", "GetInputType"),
    *("GetInputTypeCount", "GetOutputType", "GetOutputTypeCount", "KernelCompute", "KernelDestroy"),
    *("GetInputCharacteristic", "GetOutputCharacteristic", "GetInputMemoryType"),
    *("GetVariadicInputMinArity", "GetVariadicInputHomogeneity", "GetVariadicOutputMinArity"),
    *("GetVariadicOutputHomogeneity", "CreateKernelV2", "KernelComputeV2", "InferOutputShapeFn"),
    *("GetStartVersion", "GetEndVersion", "GetMayInplace", "ReleaseMayInplace", "GetAliasMap"),
    "ReleaseAliasMap",
)
# Its functions that describe an operator, and whether each takes an input's or output's index. They
# read their answers from after those fields. In Python, Ctrl-C could interrupt them.
ANSWERS = {
    "GetName": False,
    "GetExecutionProviderType": False,
    "GetInputTypeCount": False,
    "GetOutputTypeCount": False,
    "GetInputType": True,
    "GetOutputType": True,
    "GetInputCharacteristic": True,
    "GetOutputCharacteristic": True,
    "GetInputMemoryType": True,
}
FIRST_ANSWER = len(OPERATOR_FIELDS)
