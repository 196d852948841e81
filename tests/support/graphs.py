from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import numpy_helper

from ortdiffusion.export.layers import Layers
from ortdiffusion.export.precision.methods import LARGE_DENOISER, LARGE_ENCODER, in_blocks
from ortdiffusion.onnxgraph.builder import Graph
from ortdiffusion.onnxgraph.files import store_weights, write_graph
from ortdiffusion.onnxgraph.wiring import all_nodes
from ortdiffusion.runtime.engine.machine import usable_threads
from tests.support.measures import relative_error


def load_graph(folder, part, file="model.onnx"):
    return onnx.load(folder / part / file, load_external_data=False)


def operators(model):
    return {node.op_type for node in all_nodes(model.graph.node)}


def shapes(values):
    return {
        value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]
        for value in values
    }


def emulate_bf16(path):
    """Rewrite a graph for the CPU: each bf16 node works in fp32, and rounds its result."""
    model = onnx.load(path)
    bf16, fp32 = onnx.TensorProto.BFLOAT16, onnx.TensorProto.FLOAT
    narrow = {tensor.name for tensor in model.graph.initializer if tensor.data_type == bf16}
    nodes = []
    for node in model.graph.node:
        if node.op_type == "Cast":
            narrow.update(node.output if node.attribute[0].i == bf16 else ())
        elif narrow & set(node.input):
            (result,) = node.output
            if node.op_type in ("MatMul", "MultiHeadAttention", "Add"):
                assert set(node.input) - {""} <= narrow, "its inputs must all have one type"
            for place, name in enumerate(node.input):
                if name in narrow:
                    node.input[place] = f"{result}/{place}"
                    nodes.append(
                        onnx.helper.make_node("Cast", [name], [node.input[place]], to=fp32)
                    )
            node.output[0] = f"{result}/wide"
            nodes.append(node)
            node = onnx.helper.make_node("Cast", node.output, [result], to=bf16)
            narrow.add(result)
        nodes.append(node)
    model.graph.ClearField("value_info")
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def fp16_peaks(path, *inputs):
    """Run an fp16 graph in fp32. Return its output, and the peak of each of its fp16 values."""
    model, half, full = onnx.load(path), onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    graph, make = model.graph, onnx.helper.make_node
    held = {tensor.name for tensor in graph.initializer if tensor.data_type == half}
    for tensor in (each for each in graph.initializer if each.name in held):
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor).astype("f"), tensor.name)
        )
    nodes, peaks = [], []
    for node in graph.node:
        nodes.append(node)
        is_half = node.op_type != "Shape" and node.input[0] in held
        if node.op_type == "Cast" and (is_half := node.attribute[0].i == half):
            node.attribute[0].i = full
        for name in node.output if is_half else ():
            held.add(name)
            peaks += [f"{name}/Max", f"{name}/Min"]
            nodes += [make(f"Reduce{end}", [name], [f"{name}/{end}"]) for end in ("Max", "Min")]
    outputs = [graph.output[0], *map(onnx.helper.make_empty_tensor_value_info, peaks)]
    model.graph.CopyFrom(onnx.helper.make_graph(nodes, "", graph.input, outputs, graph.initializer))
    model.graph.name = "peaks"
    options = onnxruntime.SessionOptions()
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # frees each value early
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.enable_mem_pattern = usable_threads() or 0, False
    opened = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [each.name for each in opened.get_inputs()]
    output, *found = opened.run(None, dict(zip(names, inputs, strict=True)))
    return output, np.abs([each.item() for each in found]).reshape(-1, 2).max(1)


def run_graph(graph, **inputs):
    """One of the export's graphs, while it is still under construction."""
    write_graph(graph.to_model(), store_weights(graph.weights, None), Path("graph.onnx"))
    return session("graph.onnx").run(None, inputs)[0]


def emulate_cuda(model):
    """Rewrite a graph for the CPU, with the CUDA-only operators as their schemas describe them."""
    nodes = []
    # One that an adapter changes is renamed.
    stored = {each.name.partition("/before_")[0]: each for each in model.graph.initializer}

    def op(kind, *inputs, **attributes):
        names = []
        for value in inputs:
            if not isinstance(value, str):
                value = op("Constant", value=numpy_helper.from_array(np.asarray(value)))
            names.append(value)
        nodes.append(onnx.helper.make_node(kind, names, [f"emulated_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def nhwc_conv(x, weight, *bias, **attributes):
        x, weight = (op("Transpose", each, perm=[0, 3, 1, 2]) for each in (x, weight))
        return op("Transpose", op("Conv", x, weight, *bias, **attributes), perm=[0, 2, 3, 1])

    def group_norm(x, gamma, beta, groups, epsilon, activation, channels_last):
        scales = stored[gamma]
        width = scales.dims[0] // groups
        assert (channels_last, width % 2, scales.data_type) == (1, 0, onnx.TensorProto.FLOAT)
        y = op("Reshape", op("Cast", x, to=onnx.TensorProto.FLOAT), [0, -1, groups, width])
        y = op("Sub", y, op("ReduceMean", y, [1, 3]))
        variance = op("ReduceMean", op("Mul", y, y), [1, 3])
        y = op("Div", y, op("Sqrt", op("Add", variance, np.float32(epsilon))))
        y = op("Add", op("Mul", op("Reshape", y, op("Shape", x)), gamma), beta)
        return op("CastLike", op("Mul", y, op("Sigmoid", y)) if activation else y, x)

    def bias_split_gelu(x, bias):
        (width,) = stored[bias].dims
        assert width in (2560, 5120, 6144, 10240, 12288)
        both, half = op("Add", x, bias), width // 2
        left, right = (op("Slice", both, [at], [at + half], [2]) for at in (0, half))
        return op("Mul", left, op("Gelu", right))

    known = {"NhwcConv": nhwc_conv, "GroupNorm": group_norm, "BiasSplitGelu": bias_split_gelu}
    for node in model.graph.node:
        if node.op_type in known:
            attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
            result = known[node.op_type](*node.input, **attributes)
            node = onnx.helper.make_node("Identity", [result], node.output)
        nodes.append(node)
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def write_matmul(method, weight, x, path):
    module = torch.nn.Sequential(torch.nn.Linear(*weight.shape[::-1], bias=False))
    graph = Graph("matmul", 20, True)
    layers = Layers(graph, module, lambda name: weight, method.matmul)
    graph.output("y", layers.linear(module[0], graph.input("x", x.shape)), [len(x), len(weight)])
    write_graph(graph.to_model(), store_weights(graph.weights, None), path)


def matmul_errors(precision, weight, x, folder):
    """For each token, through one real graph."""
    methods = LARGE_ENCODER | {"rotated": LARGE_DENOISER["int8"], "coarse": in_blocks(4, 128)}
    write_matmul(methods[precision], weight, x, folder / "m.onnx")
    (actual,) = session(folder / "m.onnx").run(None, {"x": x})
    return list(map(relative_error, actual, x @ weight.T))
