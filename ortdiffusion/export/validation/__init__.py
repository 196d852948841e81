"""Proving an export against its reference."""
