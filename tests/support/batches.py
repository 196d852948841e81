import json
import subprocess
import sys
import time
from pathlib import Path

QUICK = ("-m", "demo", "--provider", "cpu", "--steps", "2", "--width", "64", "--height", "64")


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
