"""Carrying out a request: its inputs, its plan, the denoiser and the loop."""
