def watch(pipe):
    """A list that gets each run's graph, as PART/FILE without `.onnx`, and its inputs."""
    runs = []
    pipe._graphs.observer = lambda path, inputs: runs.append(
        (f"{path.parent.name}/{path.stem}", inputs)
    )
    return runs


def rows_of(runs, graph, name):
    return [len(inputs[name]) for each, inputs in runs if each == graph]


def count(runs, graph):
    return sum(each == graph for each, _ in runs)
