"""One denoiser for guided and unguided steps: an ONNX If chooses by the `cfg_scale` input."""

import sys

from ortdiffusion.export import export_model


def main(source: str = "sd15", output: str = "models/sd15-if") -> None:
    export_model(source, output, only="unet", cfg="if")


if __name__ == "__main__":
    main(*sys.argv[1:])
