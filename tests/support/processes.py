"""The product in a process of its own: the server, a batch, and a shortage of disk or memory."""

import json
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

QUICK = ("-m", "demo", "--provider", "cpu", "--steps", "2", "--width", "64", "--height", "64")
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
def serving(*flags, folder=None, **process):
    """`ortdiffusion serve` on a free port of loopback. Gives its URL."""
    command = [sys.executable, "-m", "ortdiffusion", "serve", *map(str, flags), "--port", "0"]
    process |= {"stdout": subprocess.PIPE, "text": True, "cwd": folder}
    with subprocess.Popen(command, **process) as child:
        try:
            yield child.stdout.readline().strip()
        finally:
            child.terminate()


@contextmanager
def serving_app(app, **config):
    """uvicorn on a thread and a free port of loopback. Gives its URL."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, **config))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        finally:
            server.should_exit = True
            thread.join()


def results(folder):
    return list(map(json.loads, Path(folder, "results.jsonl").read_text("utf-8").splitlines()))


def images(folder):
    return {path.name: path.read_bytes() for path in Path(folder, "images").iterdir()}


def start_batch(*arguments):
    command = [sys.executable, "-m", "ortdiffusion", "batch", *arguments]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for_images(child, folder, count):
    while len(list(Path(folder).glob("images/*.png"))) < count:
        assert child.poll() is None, child.stderr.read()
        time.sleep(0.005)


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
