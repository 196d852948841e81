"""Reduced precisions, and the layers and passes that write them."""
