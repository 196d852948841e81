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

    `y = relu(product(silu(norm(concat(x, x2)))) * gelu(gate's product) + addend + addend2)`
    """

    X = 0
    X2 = 1
    GAIN = 2  # of the norm
    SHIFT = 3
    MOMENTS = 4  # of x, from the layer that made it
    MOMENTS2 = 5
    BALANCE = 6  # multiplies each input channel of an int8 product
    WEIGHT = 7
    BIAS = 8
    WEIGHT_STEPS = 9  # in int8: each output's step size
    WEIGHT_SUMS = 10  # in int8: the sum of each tap's levels, for each output
    GATE_WEIGHT = 11
    GATE_BIAS = 12
    GATE_STEPS = 13
    GATE_SUMS = 14
    ADDEND = 15
    ADDEND2 = 16
    SIDES = 17  # to upsample to, before the product


class Output(IntEnum):
    Y = 0
    WORKSPACE = 1  # an output, so that ONNX Runtime's arena provides it
    MOMENTS = 2


# The attributes of `Layer`, with their values when nothing is fused. A norm is a group norm, or a
# layer norm if `groups` is 0. Both operators also have `threads`, the most that may work at once.
LAYER_ATTRIBUTES = {
    "channels": 0,
    "kernel": 1,
    "stride": 1,
    "pad_before": 0,
    "pad_after": 0,
    "groups": 0,
    "epsilon": 1.0,
    "silu": 0,
    "relu": 0,
    "keeps_moments": 0,
    "reserve": 0,  # further bytes of workspace for each pixel, which are never touched
}
MOST_RESERVED = 1 << 20
# The number of each one's inputs, and its outputs. `Attention` takes queries, keys and values, and
# has the attributes `num_heads` and `format`.
OPERATORS = {"Layer": (len(LayerInput), len(Output)), "Attention": (3, 2)}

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
