"""Reduced precision for large transformers: their matmuls shrink, and all else stays fp32."""
