"""Generating images from an export, on ONNX Runtime alone."""
