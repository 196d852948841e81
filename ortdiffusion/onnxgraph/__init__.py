"""Building, editing and describing ONNX graphs."""
