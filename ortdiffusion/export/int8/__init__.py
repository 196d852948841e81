"""Calibrated int8 for UNets and VAE decoders, on the CPU provider.

`calibrate` watches real steps for each layer's ranges (`ranges`), measures what `rounding` each
layer would do to the network's output (`sensitivity`), and picks the layers that `layers` writes.
"""
