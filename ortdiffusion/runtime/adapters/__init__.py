"""LoRAs and textual inversions, applied to an export without changing its files.

A graph lists its sites: where each layer reads and writes. A branch is added there as the
graph loads, and its weights become inputs. A request without adapters runs the plain graph.
"""
