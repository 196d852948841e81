"""Calibrated int8: in the CPU provider's own operators, or as QDQ for other compilers."""
