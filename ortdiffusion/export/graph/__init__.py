"""ONNX graphs: building them, and writing them to disk."""
