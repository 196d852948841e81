"""Finding weight files, reading their formats, and matching their tensors to a network."""
