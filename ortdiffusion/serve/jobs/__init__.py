"""The one queue under every API, and the work that it does: drawing and upscaling."""
