"""Z-Image's transformer for an NPU compiler: static, portable, fp16, with calibration inputs."""

import sys

from ortdiffusion.export import export_model


def main(source: str = "z-image-turbo", output: str = "models/z-image-transformer") -> None:
    sizes = {"static": True, "width": 496, "height": 864, "batch": 1, "prompt_length": False}
    graph = {"target": "portable", "precision": "fp16", "opset": 17, "slim": True}
    inputs = f"{output}-calibration"
    export_model(source, output, only="transformer", save_calibration=inputs, **sizes, **graph)


if __name__ == "__main__":
    main(*sys.argv[1:])
