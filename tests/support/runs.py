"""Watching which graphs a pipeline runs, and running them as absent hardware would."""

import dataclasses

from ortdiffusion.runtime import vae
from tests.support.measures import relative_error


def watch(pipe):
    """A list that gets each run's graph, as PART/FILE without `.onnx`, and its inputs."""
    runs = []
    pipe._pool.observer = lambda path, inputs: runs.append(
        (f"{path.parent.name}/{path.stem}", inputs)
    )
    return runs


def watch_loaded(pipe):
    """A list that gets the folder of each run's graph, and how many parts are loaded then."""
    runs = []
    pipe._pool.observer = lambda path, _: runs.append(
        (
            path.parent,
            len({each.group for each in (s.graph for s in pipe._pool._sessions.values())}),
        )
    )
    return runs


def rows_of(runs, graph, name):
    return [len(inputs[name]) for each, inputs in runs if each == graph]


def count(runs, graph):
    return sum(each == graph for each, _ in runs)


def as_if(table, name):
    """The row gets its own graphs, shapes and options, and the CPU's kernels run them."""
    table[name] = dataclasses.replace(
        table[name],
        ort_name="CPUExecutionProvider",
        plugin=None,
        is_nvidia=False,
        fallback=None,
        device=None,
    )
    return name


def whole_and_tiled(model, pixels, monkeypatch, gigabytes):
    """The errors of encoding and decoding in so little memory, and how many runs they all took."""
    runs = []
    model.pool.observer = lambda path, inputs: runs.append(path.parent.name)
    latents = vae.encode(model, pixels).mean
    whole = vae.decode(model, latents)
    assert runs == ["vae_encoder", "vae_decoder"]
    monkeypatch.setenv("ORTDIFFUSION_MEMORY_GB", str(gigabytes))
    encoded, decoded = vae.encode(model, pixels).mean, vae.decode(model, latents)
    assert not any("segment" in path.name for path in model.pool.loaded)
    assert runs.count("vae_decoder") > 2 < runs.count("vae_encoder")
    return relative_error(encoded, latents), relative_error(decoded, whole), len(runs)
