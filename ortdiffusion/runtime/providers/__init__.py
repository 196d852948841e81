"""Execution providers, and the memory and threads that they can use."""
