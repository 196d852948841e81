import subprocess
import sys
from contextlib import contextmanager


@contextmanager
def serving(*flags, folder=None):
    """`ortdiffusion serve` on a free port of loopback. Gives its URL."""
    command = [sys.executable, "-m", "ortdiffusion", "serve", *map(str, flags), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=folder) as child:
        try:
            yield child.stdout.readline().strip()
        finally:
            child.terminate()
