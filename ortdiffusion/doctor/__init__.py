"""Checking the installed providers on the user's machine, and describing that machine."""
