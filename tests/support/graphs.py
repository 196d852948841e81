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


def session(path):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
