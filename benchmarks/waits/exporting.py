"""Exporting SD 1.5 in fp32 without validation, beside `torch.onnx.export`."""

import shutil

from benchmarks.waits import sd
from benchmarks.waits.timing import Places, Rows, command_seconds

_ROW = "SD: exporting"
_PEER_COMMAND = """
import sys
from pathlib import Path
from benchmarks.speed import job, plain
Path(sys.argv[2]).mkdir()
plain.export(job.Job(*map(Path, sys.argv[1:]), 512, 7.5, True))
"""


def prepare(places: Places) -> None:
    sd.source_of(places)


def ours(places: Places) -> Rows:
    source, folder = places.work / "sd15", places.work / "exported"
    flags = ["-o", folder, "--precision", "fp32", "--provider", "cpu", "--validate", "none"]
    yield _ROW, command_seconds("-m", "ortdiffusion", "export", source, *flags)
    shutil.rmtree(folder)


def peer(places: Places) -> Rows:
    source, folder = places.work / "sd15", places.work / "exported"
    yield _ROW, command_seconds("-c", _PEER_COMMAND, source, folder)
    shutil.rmtree(folder)
