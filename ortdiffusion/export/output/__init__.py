"""Writing the export folder."""
