"""What an application needs: threads, cancelling, and its own arrays and options."""

import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from ortdiffusion import Pipeline, Request, model_info
from ortdiffusion.errors import CancelledError, InputError
from ortdiffusion.runtime.engine.sessions import Session
from ortdiffusion.runtime.sampling.noise import Noise
from tests.support.paths import ROOT, SUNSET, edit_json, read_json
from tests.support.runs import watch

QUICK = {"seed": 1, "steps": 2, "width": 64, "height": 64}


@pytest.fixture
def pipe():
    with Pipeline("demo", provider="cpu") as pipeline:
        yield pipeline


def varied_requests():
    return [
        Request(
            f"Draw a {subject}",
            seed=seed,
            steps=10 if seed == 3 else 3,
            width=64 + 8 * seed,
            height=64,
            sampler=("euler-a", "dpmpp-2m", "unipc")[seed % 3],
            fast=seed == 3,
            lora=SUNSET if seed == 5 else None,
        )
        for seed, subject in enumerate(["dog", "cat", "fox", "owl"] * 2)
    ]


def test_eight_threads_get_the_pixels_of_one(pipe):
    requests, together = varied_requests(), threading.Barrier(8)

    def draw(request):
        together.wait()
        return pipe.generate(request).image

    with ThreadPoolExecutor(8) as threads:
        images = list(threads.map(draw, requests))
    assert images == [pipe.generate(request).image for request in requests]


def test_many_requests_load_each_network_once_and_fail_alone(demo):
    requests = varied_requests()[:4]
    requests.insert(2, Request("a dog", width=65))
    with Pipeline("demo", provider="cpu", low_memory=True) as pipe:
        runs = watch(pipe)
        results = pipe.generate_many(requests)
    assert isinstance(results.pop(2), InputError)
    assert [each.image for each in results] == [demo.generate(r.request).image for r in results]
    parts = [graph.partition("/")[0] for graph, _ in runs]
    assert parts == sorted(parts)  # text_encoder, unet, vae_decoder


@pytest.mark.parametrize("way", ["event", "stream", "ctrl-c", "close"])
def test_a_generation_stops_inside_a_graph(pipe, way, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    expected, cancel = pipe.generate("a dog", **QUICK).image, threading.Event()
    steps = pipe.stream("a dog", width=1024, height=1024, cancel=cancel)
    stop = {
        "event": cancel.set,
        "stream": steps.close,
        "ctrl-c": lambda: signal.raise_signal(signal.SIGINT),
        "close": pipe.close,
    }[way]
    finished, run = [], Session.run

    def noted(self, *arguments):
        if "deep" in self.graph.path.name:  # takes about a second at this size
            threading.Timer(0.02, stop).start()
        outputs = run(self, *arguments)
        finished.append(self.graph.path.name)
        return outputs

    with monkeypatch.context() as patch:
        patch.setattr(Session, "run", noted)
        with pytest.raises(KeyboardInterrupt if way == "ctrl-c" else CancelledError):
            next(steps)
    assert "first" in finished[-1]
    assert list(steps) == []
    if way != "close":
        assert pipe.generate("a dog", **QUICK).image == expected


def test_cancelling_one_leaves_the_others(pipe):
    first, second = (pipe.stream("a dog", **QUICK) for _ in range(2))
    next(first), next(second)
    first.close()
    with pytest.raises(CancelledError):
        next(first)
    assert next(second).result.image == pipe.generate(second.request).image


def test_a_pipeline_leaves_no_thread_behind():
    before = set(threading.enumerate())
    closed, dropped = (Pipeline("demo", provider="cpu") for _ in range(2))
    threads = set(threading.enumerate()) - before
    dropped.generate("a dog", **QUICK)
    closed.close(), closed.close()
    del dropped
    gc.collect()
    for thread in threads:
        thread.join(30)
    assert len(threads) == 2 and not any(thread.is_alive() for thread in threads)


def test_importing_opens_no_model_and_no_socket():
    script = """
import sys
def refuse(event, arguments):
    assert not event.startswith(("socket.connect", "socket.getaddr", "socket.send")), event
    assert event != "open" or "demo" not in str(arguments[0]), arguments
sys.addaudithook(refuse)
from ortdiffusion import Pipeline
assert not {"onnxruntime", "huggingface_hub", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert files("ortdiffusion").joinpath("py.typed").is_file()


def test_own_latents_and_embeddings(demo, cli):
    expected = demo.generate("a (dog:1.2)", negative="a cat", count=2, **QUICK)
    latents = np.concatenate([Noise(seed, (1, 4, 8, 8))() for seed in (1, 2)])
    negative = {f"negative_{name}": each for name, each in demo.encode("a cat").items()}
    own = {"latents": latents, **demo.encode("a (dog:1.2)"), **negative}
    result = demo.generate("", steps=2, count=2, **own)
    assert result.images == expected.images
    assert "latents" in cli("info", result.save("a.png"))[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"latents": np.ones((2, 4, 8, 8))}, r"Give it \[1, 4, 8, 8\]"),
        ({"latents": np.ones((1, 4, 8, 8)), "width": 128}, r"Give it \[1, 4, 8, 16\]"),
        ({"latents": "noise"}, "array of finite numbers"),
        ({"prompt_embeds": np.full((1, 7, 64), np.nan)}, "finite"),
        ({"prompt_embeds": np.ones((1, 7, 63))}, r"Give it \[1, 7, 64\]"),
        ({"pooled_prompt_embeds": np.ones((1, 64))}, "takes prompt_embeds"),
    ],
)
def test_arrays_that_do_not_fit(demo, options, message):
    with pytest.raises(InputError, match=message):
        demo.stream("", **options)


def test_own_options_reach_onnx_runtime():
    session = {"enable_profiling": True, "session.force_spinning_stop": False}
    own = {"session_options": session, "provider_options": {"use_arena": 1}}
    with Pipeline("demo", provider="cpu", **own) as pipe:
        pipe.generate("a dog", **QUICK)
        options = next(iter(pipe._pool._sessions.values()))._session.get_session_options()
        assert options.get_session_config_entry("session.force_spinning_stop") == "0"
    assert list(Path().glob("onnxruntime_profile*.json"))
    for faulty in ({"enable_profilng": True}, {"intra_op_num_threads": "two"}):
        with pytest.raises(InputError, match="session option"):
            Pipeline("demo", session_options=faulty)


def test_a_fingerprint_follows_what_decides_the_pictures(demo, demo_copy):
    assert model_info(demo_copy).fingerprint == demo.info.fingerprint
    recipe = read_json(manifest := demo_copy / "ortdiffusion.json")["recipe"]
    edit_json(manifest, recipe=recipe | {"defaults": recipe["defaults"] | {"steps": 5}})
    assert model_info(demo_copy).steps == 5
    assert model_info(demo_copy).fingerprint != demo.info.fingerprint


@pytest.mark.parametrize(
    ("example", "printed"),
    [("script", "dog.png"), ("asyncio_service", "cat: cat.png fox: gave up")],
)
def test_the_examples(example, printed):
    output = subprocess.check_output(
        [sys.executable, ROOT / "examples" / f"{example}.py"], text=True
    )
    assert output.split() == printed.split()
    assert len(list(Path().glob("*.png"))) == 1


def test_unloading_frees_the_sessions_without_walking_an_applications_objects(demo, monkeypatch):
    demo.generate("Draw a dog", steps=1)
    sessions = [weakref.ref(own._session) for own in demo._pool._sessions.values()]
    monkeypatch.setattr(gc, "collect", lambda: pytest.fail("it collected garbage"))
    gc.disable()
    try:
        demo.unload()
        assert sessions and not any(session() for session in sessions)
    finally:
        gc.enable()
