"""Each network as ONNX nodes, read off its weightless torch module."""
