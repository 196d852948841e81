"""Samplers, noise schedules and noise. None of them knows about graphs."""
