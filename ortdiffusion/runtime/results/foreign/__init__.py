"""The settings that other programs keep in their images."""
