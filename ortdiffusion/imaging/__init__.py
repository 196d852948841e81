"""Reading image files as they look, for the runtime and the server alike."""
