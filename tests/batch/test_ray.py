"""On a real Ray, started by the command itself."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image
from safetensors.numpy import save_file

from ortdiffusion import Pipeline, Request
from ortdiffusion.batch.workers import _plan_workers
from ortdiffusion.errors import SetupError
from ortdiffusion.runtime.engine.providers import PROVIDERS
from tests.support.measures import psnr
from tests.support.paths import snapshot
from tests.support.processes import QUICK, images, results, start_batch, wait_for_images

pytestmark = pytest.mark.slow

pytest.importorskip("ray")


def ray_workers(child):
    found = []
    for each in psutil.Process(child.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [each] * ("RayWorker" in " ".join(each.cmdline()))
    return found


def test_two_workers_draw_the_local_images_though_one_is_killed(cli):
    Path("a.csv").write_text("prompt,width\n" + "a dog,\na cat,\na fox,\n" * 30 + "an owl,65\n")
    assert cli("batch", "a.csv", "-o", "local", *QUICK)[0] == 1
    with start_batch("--ray", "a.csv", "-o", "out", "--workers", "2", *QUICK) as child:
        wait_for_images(child, "out", 10)
        workers = ray_workers(child)
        listening = [c for each in workers for c in each.net_connections() if c.status == "LISTEN"]
        assert len(workers) == 2
        assert listening and all(each.laddr.ip.endswith("127.0.0.1") for each in listening)
        workers[0].kill()
        assert len(list(Path("out/images").iterdir())) < 90
        messages = child.stderr.read()
    assert child.returncode == 1 and "90 drawn, 0 already done, 1 failed" in messages
    assert "Line 92: The width" in messages and "Traceback" not in messages
    assert len(results("out")) == 91
    assert snapshot(Path("out")) == snapshot(Path("local"))


CRASHING = """
import json, os
from ortdiffusion.batch import run_batch

def crash_on_wide_images(image):
    return image.width > 64 and os._exit(1)

summary = run_batch(
    "a.csv", "out", "demo", defaults={"steps": 2, "width": 64, "height": 64}, provider="cpu",
    ray="local", workers=1, low_memory=True, safety_filter=crash_on_wide_images,
    embedding_folder="words",
)
print(json.dumps([summary.drawn, summary.failures]))
"""


def test_a_row_that_always_kills_its_worker_fails_alone():
    Path("words").mkdir()
    save_file({"emb_params": np.ones((1, 64), np.float32)}, "words/zorp.safetensors")
    Path("a.csv").write_text("prompt,width\na zorp,\na cat,72\na fox,\n")
    printed = subprocess.check_output([sys.executable, "-c", CRASHING], text=True)
    drawn, failures = json.loads(printed.splitlines()[-1])
    assert drawn == 2 and list(failures) == ["3"] and "died on each of 3 attempts" in failures["3"]
    zorp, _, fox = results("out")
    assert sorted(images("out")) == sorted(Path(row["images"][0]).name for row in (zorp, fox))
    with Pipeline("demo", provider="cpu") as pipeline:
        expected = pipeline.generate(Request(**zorp["request"], embedding="words/zorp.safetensors"))
    assert psnr(Image.open(Path("out", zorp["images"][0])), expected.image) >= 70


class Cluster:
    def __init__(self, *resources):
        self.nodes = lambda: [{"Alive": True, "Resources": each} for each in resources]


@pytest.mark.parametrize(
    ("workers", "opening", "expected"),
    [
        (None, {}, (2, {"num_gpus": 1, "num_cpus": 0}, None)),
        (3, {"provider": "cuda"}, (3, {"num_gpus": 0.5, "num_cpus": 0}, None)),
        (None, {"provider": "cpu"}, (4, {"num_cpus": 8}, 8)),
        (None, {"provider": "CPUExecutionProvider"}, (4, {"num_cpus": 8}, 8)),
        (None, {"provider": "openvino-gpu"}, (2, {"num_gpus": 1, "num_cpus": 0}, None)),
        (2, {"provider": "cpu"}, (2, {"num_cpus": 16}, 16)),
        (None, {"provider": "cpu", "threads": 4}, (9, {"num_cpus": 4}, 4)),
    ],
)
def test_how_a_cluster_is_shared_out(workers, opening, expected):
    machines = Cluster({"CPU": 4}, {"CPU": 16, "GPU": 1}, {"CPU": 16, "GPU": 1})
    assert _plan_workers(machines, workers, opening) == expected


@pytest.mark.parametrize(("workers", "provider"), [(3, "cpu"), (1, "cuda"), (1, "MIGraphX")])
def test_workers_that_could_never_start_are_refused(workers, provider):
    with pytest.raises(SetupError, match="Ray has"):
        _plan_workers(Cluster({"CPU": 2}), workers, {"provider": provider})


@pytest.mark.parametrize("row", PROVIDERS.values(), ids=PROVIDERS)
def test_which_providers_take_a_gpu_agrees_with_their_table(row):
    takes_gpu = row.is_gpu and row.name not in ("openvino-npu", "qnn")  # those two are NPUs
    _, reserved, _ = _plan_workers(Cluster({"CPU": 8, "GPU": 1}), 1, {"provider": row.name})
    assert ("num_gpus" in reserved) == takes_gpu
    if row.is_nvidia:
        for name in (row.name, row.ort_name):
            with pytest.raises(SetupError, match="no GPU"):
                _plan_workers(Cluster({"CPU": 8}), 1, {"provider": name})


def test_flags_that_cannot_work(cli):
    for flags, message in (
        (("--ray", "ray://head:10001"), "HOST:PORT"),
        (("--workers", 2), "--ray"),
    ):
        status, _, messages = cli("batch", "a.txt", "-o", "out", "-m", "demo", *flags)
        assert status == 2 and message in messages


def test_an_address_where_nothing_listens(cli):
    with socket.socket() as idle:
        idle.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{idle.getsockname()[1]}"
        status, _, messages = cli("batch", "a.txt", "-o", "out", "-m", "demo", "--ray", address)
    assert status == 2 and f"Can't reach Ray at {address}" in messages
