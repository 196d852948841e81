"""ONNX Runtime's sessions: opening, feeding and unloading them."""
