"""The decoder of SDXL's fp16-fix VAE, in fp32, for one 1 x 4 x 128 x 128 input."""

import sys

from ortdiffusion.export import export_model


def main(source: str = "madebyollin/sdxl-vae-fp16-fix", output: str = "models/sdxl-vae") -> None:
    sizes = {"static": True, "batch": 1, "latent_width": 128, "latent_height": 128}
    export_model(source, output, only="vae_decoder", precision="fp32", target="portable", **sizes)


if __name__ == "__main__":
    main(*sys.argv[1:])
