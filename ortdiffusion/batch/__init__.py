"""Drawing a file of prompts into a folder, resumably. A client of the public API."""

from ortdiffusion.batch.run import Summary, run_batch

__all__ = ["Summary", "run_batch"]
