"""What a caller asks for. It is checked here without a model."""
