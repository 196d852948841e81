"""An opened export: running its parts, and fitting them in memory."""
