"""Running the source in diffusers, and the export in a process without torch."""
