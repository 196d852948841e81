"""LoRAs and textual inversions, applied to an export without changing its files.

An export records each layer's `sites`. `splice` adds a branch there as a graph loads, and what
the branch multiplies by is an input of the graph. A request without adapters runs the plain graph.
"""
