"""The API of AUTOMATIC1111's Stable Diffusion web UI, and of its ControlNet extension."""
