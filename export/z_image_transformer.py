"""Z-Image's transformer for an NPU compiler: static, portable, fp16, with calibration inputs.

Its inputs and output are fp16 too, except the timestep. A third argument, "plain", leaves out the
scaling of each token, and keeps in fp32 the nodes that are measured to need it.
"""

import sys

from ortdiffusion.errors import check_choice
from ortdiffusion.export import export_model


def main(
    source: str = "z-image-turbo", output: str = "models/z-image-transformer", form: str = "scaled"
) -> None:
    check_choice("form", form, ("scaled", "plain"))
    sizes = {"static": True, "width": 496, "height": 864, "batch": 1, "prompt_length": False}
    graph = {"target": "portable", "opset": 17, "slim": True}
    half = {"precision": "fp16", "io_dtype": "native", "token_scaling": form == "scaled"}
    inputs = f"{output}-calibration"
    export_model(
        source, output, only="transformer", save_calibration=inputs, **sizes, **graph, **half
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
