"""Folders that optimum-onnx wrote: their configs stand in for a manifest."""
