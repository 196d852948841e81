"""Programs that end or fork while they have a pipeline."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="forks")
START = """
import atexit, gc, os, sys, threading, time

def draw(pipe):
    return pipe.generate("a dog", seed=1, steps=2, width=64, height=64).image

def open_demo(provider="cpu"):
    from ortdiffusion import Pipeline
    return Pipeline("demo", provider=provider, threads=2)

def keep_drawing(pipe, **options):
    def work():
        while True:
            pipe.generate("a dog", **options)
    threading.Thread(target=work, daemon=True).start()

def wait_for(owner, name):
    reached, method = threading.Event(), getattr(owner, name)
    setattr(owner, name, lambda *given, **more: reached.set() or method(*given, **more))
    return reached.wait

def attempt(job):
    try:
        job()
    except ValueError as error:
        print(type(error).__name__, error, flush=True)
"""


def run(script):
    """The lines that it prints. It must end with status 0, and without a word on stderr."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", START + script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.parametrize("method", ["__init__", "run"], ids=["loading", "running"])
def test_a_program_ends_cleanly_while_a_thread_is_in_a_graph(method):
    assert run(f"""
pipe = open_demo()
import onnxruntime
wait = wait_for(onnxruntime.InferenceSession, "{method}")
keep_drawing(pipe, steps=500)
wait()

class Slow:  # keeps the interpreter ending until the graph would return
    def __del__(self, sleep=time.sleep, pipe=pipe):
        sleep(0.3)
        pipe.close()
        print("closed")
sys.modules["slow"] = Slow()
""") == ["closed"]


def test_a_filter_that_never_returns_does_not_keep_a_program_from_ending():
    assert run("""
pipe, filtering = open_demo(), threading.Event()
from ortdiffusion.runtime.engine import session_pool
session_pool._JOB_SECONDS = 0.1
keep_drawing(pipe, steps=1, safety_filter=lambda image: filtering.set() or time.sleep(1000))
print(filtering.wait())
""") == ["True"]


def test_threads_and_exit_handlers_draw_after_the_main_thread_has_ended():
    assert run("""
def show(name):
    print(name, draw(pipe) == expected)

def finish():
    go.set()
    helper.join()
    show("early handler")

atexit.register(finish)  # before the import, so it runs after ours
pipe, go = open_demo(), threading.Event()
atexit.register(show, "late handler")
expected = draw(pipe)
helper = threading.Thread(target=lambda: go.wait() and show("daemon"), daemon=True)
helper.start()
threading.Thread(target=lambda: threading.main_thread().join() or show("thread")).start()
""") == [f"{name} True" for name in ("thread", "late handler", "daemon", "early handler")]


@needs_fork
@pytest.mark.parametrize("end", ["steps.close(), pipe.close()", "del pipe, steps; gc.collect()"])
def test_what_a_child_inherits_raises_and_it_can_open_its_own(end):
    *errors, child, parent = run(f"""
pipe, busy = open_demo(), open_demo()
expected, steps = draw(pipe), pipe.stream("a dog", steps=3)
next(steps)
import onnxruntime
wait = wait_for(onnxruntime.InferenceSession, "run")
keep_drawing(busy, steps=500)
wait()
if not os.fork():
    attempt(lambda: draw(pipe))
    attempt(lambda: next(steps))
    attempt(lambda: pipe.encode("a dog"))
    attempt(lambda: busy.set_loras())
    {end}
    print("child", draw(open_demo()) == expected)
    sys.exit()
print("parent", os.wait()[1], draw(pipe) == expected, len(list(steps)))
""")
    assert (child, parent, len(errors)) == ("child True", "parent 0 True 2", 4)
    assert all("Open the pipeline after the fork" in error for error in errors)


def test_a_program_ends_cleanly_while_a_thread_opens_a_pipeline():
    assert run("""
import onnxruntime
from ortdiffusion import Pipeline
trying, try_once = threading.Event(), onnxruntime.InferenceSession.run

def try_often(*given):
    trying.set()
    return [try_once(*given) for _ in range(20_000)][0]

onnxruntime.InferenceSession.run = try_often
threading.Thread(target=open_demo, daemon=True).start()
print(trying.wait())
""") == ["True"]


@needs_fork
def test_a_child_is_told_why_it_cannot_use_its_parents_device(webgpu):
    refused, chosen = run("""
os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the driver writes there
pipe = open_demo("webgpu")
if not os.fork():
    attempt(lambda: open_demo("webgpu"))
    print(open_demo("auto").provider, flush=True)
    os._exit(0)
os.wait()
""")
    assert refused.startswith("SetupError") and "webgpu provider, whose driver" in refused
    assert chosen != "webgpu"
