"""Each network as ONNX nodes, written from a torch module that has no weights."""
