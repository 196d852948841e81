import onnx
import onnxruntime


def load_graph(folder, part, file="model.onnx"):
    return onnx.load(folder / part / file, load_external_data=False)


def operators(model):
    return {node.op_type for node in model.graph.node}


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


def session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
