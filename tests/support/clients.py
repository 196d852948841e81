"""Clients of the server: OpenAI's, and plain HTTP."""

import base64
import http.client
import io
import json
from urllib.parse import urlsplit

from PIL import Image

KEY = "secret"
QUICK = {"size": "64x64", "extra_body": {"steps": 2, "seed": 1}}
SAME = {"width": 64, "height": 64, "steps": 2, "seed": 1}
ENDLESS = {"prompt": "a dog", "size": "1024x1024", "steps": 500, "stream": True}


def client_of(url):
    import openai

    return openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=60)


def send(url, body=None, path="/v1/images/generations", headers=None, method=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
    body = json.dumps(body) if isinstance(body, dict) else body
    headers = {"Authorization": f"Bearer {KEY}"} | (headers or {})
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers)
    return connection


def events_of(response):
    lines = response.read().decode().splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]


def ask(url, path, body=None, method=None, **headers):
    """The status, and the JSON if there is any."""
    answer = send(url, body, path, headers, method).getresponse()
    return answer.status, json.loads(answer.read() or "null")


def next_event(response):
    while not (line := response.readline()).startswith(b"data: "):
        assert line, "the stream has ended"
    return json.loads(line.removeprefix(b"data: "))


def run_job(url, fields, path="/v1/jobs"):
    """The events of its images, and the last event or the refusal."""
    answer = send(url, fields, path).getresponse()
    events = events_of(answer) if answer.status == 200 else [json.load(answer)]
    return [each for each in events if each.get("type") == "image"], events[-1]


def from_data_url(text):
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def png(image, **options):
    image.save(file := io.BytesIO(), "png", **options)
    return file.getvalue()


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def decoded(item):
    return base64.b64decode(item.b64_json)


def image_of(item):
    return Image.open(io.BytesIO(decoded(item)))
