"""A real shortage of disk or memory."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and links")
_START = """
import re, resource
from ortdiffusion import OrtDiffusionError, Pipeline

def attempt(job):
    try:
        job()
    except OrtDiffusionError as error:
        print(f"{type(error).__name__}: {error}")

pipe = Pipeline("demo", provider="cpu", threads=1)
pipe.generate("a dog", steps=1, width=64, height=64)
used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 120 * 10**6, -1))
"""


@contextmanager
def full_disk(after):
    """No file can grow past this many bytes."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (after, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def run_with_little_memory(script):
    """The lines that it prints. It has a warm `pipe`, and 120 MB more."""
    return subprocess.check_output([sys.executable, "-c", _START + script], text=True).splitlines()
