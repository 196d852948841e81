"""The SDXL refiner's UNet: unfused, opset 14, external data, a scalar timestep."""

import sys

from ortdiffusion.export import export_model


def main(source: str = "sdxl-refiner", output: str = "models/refiner-unet") -> None:
    graph = {"target": "portable", "opset": 14, "external_data": True, "scalar_timestep": True}
    export_model(source, output, only="unet", precision="fp32", **graph)


if __name__ == "__main__":
    main(*sys.argv[1:])
