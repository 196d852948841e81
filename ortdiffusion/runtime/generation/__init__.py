"""Carrying out a request: its plan, its first latents, and the loop."""
