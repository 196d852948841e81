import functools
import gc
import os
import shutil
import tempfile
import time
import types
from pathlib import Path

import pytest

from tests.support.hub import StandInHub

# Before huggingface_hub is imported: no test may reach the real hub, or the user's cache.
HUB = StandInHub()
HF_HOME = Path(tempfile.mkdtemp(prefix="hf-home-"))
for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "ORTDIFFUSION_MODELS"):
    os.environ.pop(name, None)
os.environ.pop("ORTDIFFUSION_MEMORY_GB", None)
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=str(HF_HOME),
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_ETAG_TIMEOUT="10",
    ORT_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
)


def pytest_configure():
    """With a core each, parallel workers' threads don't spin while they wait for each other."""
    worker = os.environ.get("PYTEST_XDIST_WORKER")
    if worker and hasattr(os, "sched_setaffinity"):
        cores, workers = sorted(os.sched_getaffinity(0)), os.environ["PYTEST_XDIST_WORKER_COUNT"]
        os.sched_setaffinity(0, cores[int(worker[2:]) % len(cores) :: int(workers)])


def pytest_collection_modifyitems(items):
    """The longest tests go first, or one worker would still be on them when the others end."""
    items.sort(key=lambda item: item.path.parent.name != "published")


@pytest.fixture(scope="module", autouse=True)
def cheap_garbage_collection():
    """Unloading a graph collects garbage, and would walk all of torch each time."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_unconfigure():
    shutil.rmtree(HF_HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub(monkeypatch):
    from huggingface_hub.utils import _http

    no_waiting = types.SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})
    monkeypatch.setattr(_http, "time", no_waiting)  # between its retries
    yield HUB
    HUB.reset()
    shutil.rmtree(HF_HOME, ignore_errors=True)


def outside_data(name, purpose):
    folder = Path(os.environ.get("ORTDIFFUSION_TEST_DATA", "absent"), name)
    if not folder.is_dir():
        pytest.skip(f"checks {purpose}, and ORTDIFFUSION_TEST_DATA names no folder with {name}/")
    return folder


@pytest.fixture(scope="session")
def model_configs():
    return outside_data("model-configs", "the published configs or tokenizers")


@pytest.fixture(scope="session")
def checkpoint_keys():
    return outside_data("checkpoint-keys", "the tensor names of published files")


@pytest.fixture(scope="session")
def second_model():
    """A small trained model that is less forgiving than the demo."""
    return outside_data("second-model", "a second trained model")


@pytest.fixture(scope="session")
def webgpu():
    from ortdiffusion.errors import SetupError
    from ortdiffusion.runtime.engine.selection import choose_provider

    try:
        return choose_provider("webgpu").name
    except SetupError as error:
        if os.environ.get("ORTDIFFUSION_REQUIRE_WEBGPU"):
            raise
        pytest.skip(f"fp16 overflow shows only on WebGPU. {error}")


@pytest.fixture(scope="session")
def demo():
    from ortdiffusion import Pipeline

    with Pipeline("demo", provider="cpu") as pipeline:
        yield pipeline


@pytest.fixture
def demo_copy(tmp_path):
    from ortdiffusion.runtime.library import DEMO_FOLDER

    return Path(shutil.copytree(DEMO_FOLDER, tmp_path / "copy"))


@pytest.fixture(scope="session")
def auto_without_bf16():
    """`auto` chooses as on a CPU without bf16, so that no test depends on the one that it has.

    This gives the function that it replaces.
    """
    pytest.importorskip("diffusers")
    from ortdiffusion.export import plan

    with pytest.MonkeyPatch.context() as patch:
        usual = plan._suits_bf16
        patch.setattr(plan, "_suits_bf16", lambda *arguments: False)
        yield usual


@pytest.fixture
def real_auto(auto_without_bf16, monkeypatch):
    monkeypatch.setattr("ortdiffusion.export.plan._suits_bf16", auto_without_bf16)


@pytest.fixture(scope="session")
def small(tmp_path_factory, auto_without_bf16):
    """small(name): a small checkpoint with random weights, laid out like the published one.

    A function that writes one into a folder serves as a name too.
    """
    from tests.support.checkpoints import write_small

    root = tmp_path_factory.mktemp("checkpoints")

    @functools.cache
    def get(name):
        if callable(name):
            return name(tmp_path_factory.mktemp("checkpoint") / name.__module__.rpartition(".")[2])
        return write_small(name, root / name)

    return get


@pytest.fixture(scope="session")
def weightless(tmp_path_factory):
    """weightless(name): made-up configs at the published model's size, with no weights."""
    pytest.importorskip("diffusers")
    from tests.support.configs import FULL_SIZE, write_configs

    root = tmp_path_factory.mktemp("configs")
    return functools.cache(lambda name: write_configs(root / name, *FULL_SIZE[name]))


@pytest.fixture(scope="session")
def z_image(small):
    return small("z-image")


@pytest.fixture(scope="session")
def exported(tmp_path_factory, auto_without_bf16):
    """exported(source, **options): an export that tests share, and so must leave as it is."""
    from ortdiffusion.export import export_model

    done = {}

    def get(source, **options):
        key = (source, *sorted(options.items()))
        if key not in done:
            folder = tmp_path_factory.mktemp("export") / Path(source).name
            done[key] = export_model(source, folder, **{"provider": "cpu", **options})
        return done[key]

    return get


@pytest.fixture(scope="session")
def klein(small, exported):
    """The export of a small model that takes references."""
    from tests.support import flux2

    return exported(small(flux2.write), precision="fp32", slim=False, validate="none")


@pytest.fixture
def cli(capsys):
    """cli(*arguments) gives the exit status, stdout and stderr."""
    import logging

    from ortdiffusion.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(list(map(str, arguments)))
        return stop.value.code, *capsys.readouterr()

    yield run
    logging.getLogger("ortdiffusion").handlers.clear()


@pytest.fixture
def add_ons(small, exported):
    """`models/` here, with `base` and its add-ons `edges`, `depth`, `style` and `sharp`."""
    from tests.support.add_ons import install

    return install(small, exported)
