"""Drawing on providers that are installed in environments of their own."""

import json
import os
import re
import subprocess

import pytest
from PIL import Image

# Run by another environment's Python, since ONNX Runtime's wheels overwrite each other.
DRAW = """
import json, logging, sys
from ortdiffusion import Pipeline, Request

class Placement(logging.Handler):
    def emit(self, record):
        if hasattr(record, "nodes"):
            print("providers", *record.nodes)

logging.getLogger("ortdiffusion").addHandler(Placement())
logging.getLogger("ortdiffusion").setLevel(logging.DEBUG)
folder, options, requests = json.loads(sys.argv[1])
pipe = Pipeline(folder, **options)
for number, request in enumerate(requests):
    pipe.generate(Request(**request)).save(f"{number}.png")
"""


def draw_on(provider, folder, requests, options=None, **variables):
    """The pictures, and all that the process printed."""
    variable = f"ORTDIFFUSION_{provider.upper()}_PYTHON"
    if variable not in os.environ:
        pytest.skip(f"{variable} names no Python that has the [{provider}] extra")
    job = json.dumps([str(folder), {"provider": provider, "provider_options": options}, requests])
    environment = os.environ | variables | {"ORTDIFFUSION_CACHE": "cache"}
    command = [os.environ[variable], "-c", DRAW, job]
    printed = subprocess.check_output(command, env=environment, text=True)
    return [Image.open(f"{number}.png").convert("RGB") for number in range(len(requests))], printed


def int8_kernels(printed):
    """Count the int8 layers that OpenVINO ran, in what it printed under ONEDNN_VERBOSE."""
    kernel = r"exec,cpu,(?:convolution|inner_product|matmul),.*src[:_][su]8.* wei[:_]s8"
    return len(re.findall(kernel, printed))
