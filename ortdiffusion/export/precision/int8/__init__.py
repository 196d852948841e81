"""Calibrated int8 for UNets and VAE decoders, on the CPU provider."""
