"""SD 1.5's text encoder and VAE, with standard operators at opset 14."""

import sys

from ortdiffusion.export import export_model


def main(source: str = "sd15", output: str = "models/sd15-opset14") -> None:
    for part in ("text_encoder", "vae_decoder", "vae_encoder"):
        export_model(source, output, only=part, precision="fp32", target="portable", opset=14)


if __name__ == "__main__":
    main(*sys.argv[1:])
