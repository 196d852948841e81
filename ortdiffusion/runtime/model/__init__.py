"""An export folder: finding it, opening it, and running its parts."""
