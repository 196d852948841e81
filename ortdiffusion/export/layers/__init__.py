"""torch's layers as ONNX nodes: plain, or tuned for a target with equal results."""
