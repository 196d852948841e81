"""Graph transformations, one to a file."""
