"""Checking an export against diffusers."""
