"""Watching which graphs a pipeline runs, and running them as absent hardware would."""

import dataclasses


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
