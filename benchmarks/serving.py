"""32 clients on the demo's server, and how quickly /health answers meanwhile.

python -m benchmarks.serving
"""

import base64
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from ortdiffusion import Pipeline

CLIENTS, CALLS, STEPS = 32, 4, 20
_open = build_opener(ProxyHandler({})).open


def client(url: str, number: int) -> dict[int, bytes | None]:
    """By seed: the image, or None for a 429."""
    answers: dict[int, bytes | None] = {}
    for seed in range(number * CALLS, (number + 1) * CALLS):
        body = json.dumps({"prompt": "Draw a dog", "seed": seed, "steps": STEPS}).encode()
        try:
            with _open(f"{url}/images/generations", body) as answer:
                answers[seed] = base64.b64decode(json.load(answer)["data"][0]["b64_json"])
        except HTTPError as error:
            if error.code != 429:
                raise
            answers[seed] = None
            time.sleep(int(error.headers["Retry-After"]))
    return answers


def health_ms(url: str) -> float:
    start = time.perf_counter()
    _open(url.removesuffix("v1") + "health").close()
    return 1000 * (time.perf_counter() - start)


def measure(url: str) -> None:
    health_ms(url)
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients, waits = [threads.submit(client, url, number) for number in range(CLIENTS)], []
        while not all(each.done() for each in clients):
            waits.append(health_ms(url))
            time.sleep(0.02)
    drawn = {seed: data for each in clients for seed, data in each.result().items() if data}
    with Pipeline("demo", provider="cpu") as pipe:
        own = sum(
            pipe.generate("Draw a dog", seed=seed, steps=STEPS).to_bytes() == data
            for seed, data in drawn.items()
        )
    print(f"{CLIENTS * CALLS} calls: {len(drawn)} images, {own} of them right; the rest got 429")
    print(f"/health: median {statistics.median(waits):.1f} ms, worst {max(waits):.1f} ms")


if __name__ == "__main__":
    command = ["-m", "ortdiffusion", "serve", "-m", "demo", "--provider", "cpu", "--port", "0"]
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            measure(server.stdout.readline().strip())
        finally:
            server.terminate()
