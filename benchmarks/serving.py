"""32 clients on a server with two models, over all three APIs.

python -m benchmarks.serving [MODEL MODEL] [--steps N] [--size PIXELS] [--calls N]

By default the models are the demo, and an export of it with a LoRA baked in.
"""

import argparse
import base64
import io
import json
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil
from PIL import Image

from ortdiffusion import Pipeline, model_info

CLIENTS, ROUNDS = 32, 3
ROOT = Path(__file__).parents[1]
_open = build_opener(ProxyHandler({})).open


def draw(url: str, api: int, model: str, fields: dict[str, Any]) -> str:
    """Return the image in base64."""
    if api == 0:
        with _open(f"{url}/v1/jobs", json.dumps(fields | {"model": model}).encode()) as answer:
            events = [json.loads(line[6:]) for line in answer if line.startswith(b"data: ")]
        assert len({each["id"] for each in events if "id" in each}) == 1, "another job was shown"
        assert events[-1]["type"] == "done", events[-1]
        return str(next(each["image"] for each in events if "image" in each).partition(",")[2])
    if api == 1:
        body = json.dumps(fields | {"model": model}).encode()
        with _open(f"{url}/v1/images/generations", body) as answer:
            return str(json.load(answer)["data"][0]["b64_json"])
    body = json.dumps(fields | {"override_settings": {"sd_model_checkpoint": model}}).encode()
    user = {"Authorization": "Basic " + base64.b64encode(b"%d:" % fields["seed"]).decode()}
    with _open(Request(f"{url}/sdapi/v1/txt2img", body, user)) as answer:
        return str(json.load(answer)["images"][0])


def client(
    url: str, names: list[str], seeds: range, fields: dict[str, Any]
) -> dict[int, bytes | None]:
    """By seed: the pixels, or None for a 429."""
    answers: dict[int, bytes | None] = {}
    for seed in seeds:
        try:
            image = draw(url, seed % 3, names[seed % 2], fields | {"seed": seed})
            answers[seed] = Image.open(io.BytesIO(base64.b64decode(image))).tobytes()
        except HTTPError as error:
            if error.code != 429:
                raise
            answers[seed] = None
            time.sleep(int(error.headers["Retry-After"]))
    return answers


def outsider(url: str, is_over: threading.Event) -> tuple[int, int]:
    """Return how often a client with no job looked for others' and cancelled, and what it found."""
    tries = found = 0
    while not is_over.wait(0.1):
        tries += 1
        with _open(f"{url}/sdapi/v1/progress") as answer:
            found += json.load(answer)["state"]["job_count"]
        _open(f"{url}/sdapi/v1/interrupt", b"").close()
        for path in ("/v1/jobs", f"/v1/jobs/{tries}"):
            for method in ("GET", "DELETE"):
                try:
                    _open(Request(url + path, method=method)).close()
                    found += 1
                except HTTPError as error:
                    assert error.code in (404, 405)
    return tries, found


def health_ms(url: str) -> float:
    start = time.perf_counter()
    _open(f"{url}/health").close()
    return 1000 * (time.perf_counter() - start)


@contextmanager
def serving(models: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    flags = [word for model in models for word in ("-m", model)]
    command = [sys.executable, "-m", "ortdiffusion", "serve", *flags, "--provider", "cpu"]
    quiet: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--port", "0"], text=True, **quiet) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().strip().removesuffix("/v1"), psutil.Process(server.pid)
        finally:
            server.terminate()


def measure(models: list[str], fields: dict[str, Any], calls: int) -> None:
    names = [model_info(each).name for each in models]
    answers: dict[int, bytes | None] = {}
    waits, peaks, is_over = [], [], threading.Event()
    with serving(models) as (url, server), ThreadPoolExecutor(CLIENTS + 1) as threads:
        health_ms(url)
        looking = threads.submit(outsider, url, is_over)
        try:
            for start in range(0, ROUNDS * CLIENTS * calls, CLIENTS * calls):
                seeds = (range(start + n, start + CLIENTS * calls, CLIENTS) for n in range(CLIENTS))
                clients, peak = [threads.submit(client, url, names, s, fields) for s in seeds], 0
                while not all(each.done() for each in clients):
                    waits.append(health_ms(url))
                    peak = max(peak, server.memory_info().rss)
                    time.sleep(0.02)
                answers |= {seed: data for each in clients for seed, data in each.result().items()}
                peaks.append(f"{peak / 1e6:.0f}")
        finally:
            is_over.set()
        tries, found = looking.result()
    drawn, own = {seed: data for seed, data in answers.items() if data}, 0
    for number, model in enumerate(models):
        options = {name: value for name, value in fields.items() if name != "prompt"}
        with Pipeline(model, provider="cpu") as pipe:
            own += sum(
                pipe.generate(fields["prompt"], seed=seed, **options).image.tobytes() == data
                for seed, data in drawn.items()
                if seed % 2 == number
            )
    print(f"{len(answers)} calls: {len(drawn)} images, {own} of them right; the rest got 429")
    print(f"An outsider tried {tries} times to see or cancel them, and found {found}")
    print(f"Peak resident MB in each round: {', '.join(peaks)}")
    print(f"/health: median {statistics.median(waits):.1f} ms, worst {max(waits):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--size", type=int, default=128)
    parser.add_argument("--calls", type=int, default=4, help="of each client, in each round")
    given = parser.parse_args()
    fields = {"prompt": "Draw a dog", "steps": given.steps}
    fields |= dict.fromkeys(("width", "height"), given.size)
    with tempfile.TemporaryDirectory() as scratch:
        if not (models := given.models):
            models = ["demo", str(Path(scratch, "sunset"))]
            source, lora = ROOT / "models/demo-source", ROOT / "samples/inputs/sunset.safetensors"
            export = ["export", str(source), "--lora", str(lora), "-o", models[1]]
            command = [sys.executable, "-m", "ortdiffusion", *export, "--provider", "cpu"]
            subprocess.run(command, check=True, capture_output=True)
        measure(models, fields, given.calls)


if __name__ == "__main__":
    main()
