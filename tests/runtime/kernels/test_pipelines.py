"""An export on the kernels, with no torch: the demo in int8, as format 6 stored it."""

import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ortdiffusion import Pipeline, pack_model
from ortdiffusion.errors import CancelledError, OrtDiffusionError, SetupError
from ortdiffusion.files import CACHE_VARIABLE, cache_root
from ortdiffusion.manifest import Manifest
from ortdiffusion.onnxgraph import KERNELS_DOMAIN, reading
from ortdiffusion.onnxgraph.builder import pb
from ortdiffusion.runtime import kernels, vae
from ortdiffusion.runtime.engine import machine, selection
from ortdiffusion.runtime.kernels.fusion import fuse
from ortdiffusion.runtime.kernels.modes import INT8, Library
from tests.support import kernels as k
from tests.support.measures import psnr, relative_error
from tests.support.paths import FIXTURES, SUNSET

DOG = {"seed": 1, "steps": 8}
pytestmark = pytest.mark.usefixtures("fastest")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with tarfile.open(FIXTURES / "format-6.tar.xz") as archive:
        archive.extractall(root := tmp_path_factory.mktemp("stored"), filter="data")
    return root / "format-6"


def draw(model, setup=None, **options):
    """Return an image, and how many of the graphs that made it were the kernels'."""
    with Pipeline(model, provider="cpu", **setup or {}) as pipe:
        image = pipe.generate("Draw a dog", **DOG | options).image
        return image, sum(".kernels." in path.name for path in pipe._pool.loaded)


def in_new_process(code, **variables):
    script = f"import sys; from ortdiffusion import Pipeline; {code}; print(*sys.modules)"
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.check_output(
        [sys.executable, "-c", script], env=environment, text=True
    ).split()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"width": 72, "height": 56},
        {"guidance": 1},
        {"lora": SUNSET},
        {"fast": True, "steps": 12},
    ],
)
def test_both_graphs_generate_the_fp32_image(folder, options):
    (exact, _), (plain, none) = draw("demo", **options), draw(folder, {"kernels": False}, **options)
    image, graphs = draw(folder, **options)
    assert (graphs, none) == (4, 0)
    assert min(psnr(image, exact), psnr(plain, exact)) >= 35


def test_the_image_does_not_depend_on_the_threads(folder):
    assert draw(folder, {"threads": 1}) == draw(folder, {"threads": 7})


def test_a_plain_step_has_nothing_left_between_its_layers(folder):
    with reading(folder / "unet/stage.deep.kernels.onnx") as file:
        fuse(file, threads=1)
        nodes = list(file.model.graph.node)
    operators = Counter(node.op_type for node in nodes)
    assert operators.keys().isdisjoint({"GroupNorm", "LayerNormalization", "Gelu", "Transpose"})
    assert all("time_emb_proj" in node.name for node in nodes if node.op_type == "Add")
    assert sum(node.op_type == "Concat" and node.attribute[0].i == 3 for node in nodes) == 0
    assert sum(any("/moments" in name for name in node.input) for node in nodes) > 10


def test_tiles_give_the_whole_image(folder, monkeypatch):
    with Pipeline(folder, provider="cpu") as pipe:
        latents = pipe.generate("Draw a dog", **DOG).latents.repeat(3, 3)
        whole = vae.decode(pipe._model, latents)
        monkeypatch.setattr(vae, "_first_tile", lambda *arguments: 24)
        assert relative_error(vae.decode(pipe._model, latents), whole) < 0.01


def test_a_pack_runs_with_and_without_them(folder):
    pack = pack_model(folder, "pack", provider="cpu")
    assert not list(pack.glob("*/*unfused*")) and not list(pack.glob("unet/model*.onnx"))
    for setup in ({}, {"kernels": False}):
        assert draw(pack, setup) == draw(folder, setup)
    assert not list(pack_model(folder, "other", provider="openvino").glob("*/*kernels*"))


def test_a_step_can_be_cancelled_between_its_nodes(folder):
    with Pipeline(folder, provider="cpu") as pipe:
        expected, cancel, runs = pipe.generate("Draw a dog", **DOG), threading.Event(), []

        def stop_soon(path, inputs):
            runs.append(path.name)
            if "deep" in path.name:
                cancel.set()

        pipe._pool.observer = stop_soon
        with pytest.raises(CancelledError):
            pipe.generate("Draw a dog", width=1536, height=1536, cancel=cancel)
        assert "deep.kernels" in runs[-1]
        pipe._pool.observer = None
        assert pipe.generate(expected.request).image == expected.image


@pytest.mark.skipif(sys.platform != "linux", reason="it sleeps through the C library")
def test_nodes_run_while_another_thread_holds_the_interpreter_lock(fastest):
    tokens = k.noise(np.random.default_rng(0), 3, 1, 2048, 64)
    operator = k.attention(*tokens, 1, INT8, fastest, threads=1)
    outputs = operator.run() | {"y": np.zeros_like(tokens[0])}
    binding = operator.binding(outputs)
    thread = threading.Thread(target=operator.session.run_with_iobinding, args=[binding])
    interval, sleep_with_lock = sys.getswitchinterval(), ctypes.PyDLL(None).usleep
    sys.setswitchinterval(1000)  # so the lock changes hands only when that thread gives it up
    try:
        thread.start()
        end, last = time.monotonic() + 20, memoryview(outputs["y"][0, -1])
        while not last[-1] and time.monotonic() < end:
            sleep_with_lock(1000)
        assert last[-1]
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_a_damaged_graph_gets_an_error(folder):
    """Each of some nodes loses an input, gets another's, or has an attribute changed."""
    copy, rng, errors = Path(shutil.copytree(folder, "copy")), np.random.default_rng(0), 0
    path = copy / "vae_decoder/model.kernels.onnx"
    original, latents = path.read_bytes(), k.noise(rng, 1, 4, 5, 6)
    with Pipeline(copy, provider="cpu") as pipe:
        for _ in range(60):
            nodes = (model := pb.ModelProto.FromString(original)).graph.node
            node, other = rng.choice([n for n in nodes if n.domain == KERNELS_DOMAIN], 2)
            match rng.integers(4):
                case 0:
                    node.input[rng.integers(3)] = rng.choice(["", *other.input])
                case 1:
                    rng.choice(node.attribute).i = rng.choice([0, -1, 7, 2**40])
                case 2:
                    del node.attribute[rng.integers(len(node.attribute))]
                case 3:
                    node.op_type = rng.choice(["Layer", other.op_type])
            path.write_bytes(model.SerializeToString())
            pipe._pool.unload()
            try:
                vae.decode(pipe._model, latents)
            except OrtDiffusionError:
                errors += 1
    assert errors > 25


@pytest.mark.parametrize("lacks", ["hook", "numba"])
def test_an_install_without_them_takes_the_plain_graph(folder, afresh, monkeypatch, caplog, lacks):
    find = importlib.util.find_spec
    if lacks == "hook":
        monkeypatch.setattr(kernels, "HOOK", Path("absent"))
    else:
        monkeypatch.setattr(
            importlib.util, "find_spec", lambda n: None if n == "numba" else find(n)
        )
    caplog.set_level("INFO", "ortdiffusion")
    assert draw(folder) == draw(folder, {"kernels": False})
    assert {"hook": "without a C compiler", "numba": "pip install numba"}[lacks] in caplog.text


def test_the_flag_and_an_instruction_set_that_is_unknown(folder, cli, monkeypatch):
    monkeypatch.setenv(kernels.INSTRUCTIONS_VARIABLE, "avx3")
    with pytest.raises(SetupError, match="avx3"):
        draw(folder)
    flags = ("-m", folder, "--provider", "cpu", "--steps", 2, "-o", "dog.png")
    assert cli("generate", "Draw a dog", *flags, "--no-kernels")[0] == 0


def test_auto_prefers_them_to_openvino_unless_the_cpu_has_amx(folder, monkeypatch):
    parts = Manifest.read(folder).parts.values()
    monkeypatch.setattr(selection, "is_installed", lambda provider: True)
    monkeypatch.setattr(machine, "instruction_sets", lambda: ("VNNI", "bf16"))
    assert selection.automatic_choices(parts) == ["cpu"]
    assert selection.automatic_choices(parts, allows_kernels=False) == ["cpu", "openvino"]
    monkeypatch.setattr(machine, "instruction_sets", lambda: ("VNNI", "bf16", "AMX"))
    assert selection.automatic_choices(parts) == ["cpu", "openvino"]


def test_cached_code_needs_no_numba_and_fp32_no_compiler_at_all(folder):
    generate = "Pipeline({!r}, provider='cpu').generate('Draw a dog', steps=2)".format
    modules = in_new_process(generate(str(folder)))
    assert "llvmlite" in modules and "numba" not in modules
    assert "llvmlite" not in in_new_process(generate("demo"))


def test_a_damaged_cache_is_never_run(folder, fastest):
    """Numba is set not to compile, so that what is left is the plain graph."""
    shutil.copytree(cache_root() / "kernels", "cache/kernels")
    code = f"p = Pipeline({str(folder)!r}, provider='cpu'); print("
    code += "p._pool.runs_kernels(p._model.manifest.parts['unet']))"
    variables = {CACHE_VARIABLE: "cache", "NUMBA_DISABLE_JIT": 1}
    assert in_new_process(code, **variables)[0] == "True"
    for path in Path("cache/kernels").glob(f"{fastest.name}-*"):
        path.write_bytes(path.read_bytes()[:-1])
    assert in_new_process(code, **variables)[0] == "False"


def test_a_process_waits_for_the_code_that_another_is_compiling(fastest, monkeypatch):
    from ortdiffusion.runtime.kernels import compiling, loading

    calls = []
    monkeypatch.setenv(CACHE_VARIABLE, "cache")
    monkeypatch.setattr(loading, "_machine", lambda instructions: None)
    monkeypatch.setattr(
        compiling, "compile_operators", lambda *_: calls.append(time.sleep(0.3)) or b"code"
    )
    with ThreadPoolExecutor(3) as pool:
        codes = list(pool.map(loading._object_file, [fastest] * 3, [Library.TRANSFORMERS] * 3))
    assert (codes, len(calls)) == ([b"code"] * 3, 1)
