"""Layers written for speed. Each computes what the plain one does, up to rounding."""
