"""Calibrated int8 for UNets and VAE decoders, on the CPU provider.

`calibrate` watches real steps for each layer's `ranges`. A `selection` measures what `rounding`
each layer would do to the network's output (`sensitivity`), and picks those that `layers` writes.
`check` runs the written graph on other steps, and has it written again if it is too far off.
"""
