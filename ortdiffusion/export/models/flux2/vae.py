"""FLUX.2's VAE, whose graphs work on the denoiser's latents: in patches, and normalised.

The statistics are weights and not config, so they belong in the graphs.
"""

from dataclasses import replace

import numpy as np
import torch

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.reference import TorchTensors
from ortdiffusion.export.networks.vae import Vae, VaeDecoder, VaeEncoder
from ortdiffusion.export.sources.names import Alias, AliasesOf

_PATCH = 2
_STATISTICS = ("running_mean", "running_var")


def _statistics(vae: Module) -> tuple[torch.Tensor, torch.Tensor]:
    mean, variance = (getattr(vae.bn, name)[:, None, None] for name in _STATISTICS)
    return mean, (variance + vae.config.batch_norm_eps).sqrt()


def _run_decoder(module: Module, inputs: TorchTensors) -> TorchTensors:
    mean, deviation = _statistics(module)
    latents = torch.pixel_shuffle(inputs["latent_sample"] * deviation + mean, _PATCH)
    return {"sample": module.decode(latents).sample}


def _run_encoder(module: Module, inputs: TorchTensors) -> TorchTensors:
    mean, deviation = _statistics(module)
    patches = torch.pixel_unshuffle(module.encode(inputs["sample"]).latent_dist.mean, _PATCH)
    return {"latent_sample": (patches - mean) / deviation}


class Flux2Vae(Vae):
    class_names = ("AutoencoderKLFlux2",)
    unused_tensors = (*Vae.unused_tensors, r"^bn\.num_batches_tracked$")
    free_keys = f"{Vae.free_keys} batch_norm_eps batch_norm_momentum"
    file_mark = r"^bn\."
    probe_side = Vae.probe_side // _PATCH
    odd_sizes = Sizes(batch=3, latent_height=9, latent_width=5)

    def latent_shape(self) -> tuple[int, int]:
        channels, downscale = super().latent_shape()
        return channels * _PATCH**2, downscale * _PATCH

    def make_skeleton(self) -> Module:
        vae = super().make_skeleton()
        for name in _STATISTICS:  # as parameters, they are read and accounted for like the rest
            setattr(vae.bn, name, torch.nn.Parameter(getattr(vae.bn, name)))
        return vae

    def other_names(self) -> AliasesOf:
        original = super().other_names()
        # Black Forest Labs' code has these inside the two halves.
        inside = {"quant_conv": "encoder.", "post_quant_conv": "decoder."}
        return lambda name: [*original(name), Alias(inside.get(name.split(".")[0], "") + name)]

    def statistics(self, layers: Layers) -> tuple[str, str]:
        """Return the mean and the deviation of each channel of the patches."""
        mean, variance = (layers.parameter(self.skeleton.bn, name, 2) for name in _STATISTICS)
        return mean, layers.op("Sqrt", layers.op("Add", variance, self.config.batch_norm_eps))


class Flux2VaeDecoder(Flux2Vae, VaeDecoder):
    reference = replace(VaeDecoder.reference, run=_run_decoder)

    def decode(self, layers: Layers, x: str) -> str:
        with layers.inside(self.skeleton.bn, precise=True):
            mean, deviation = self.statistics(layers)
            x = layers.op("Add", layers.op("Mul", x, deviation), mean)
            x = layers.op("DepthToSpace", x, blocksize=_PATCH, mode="CRD")
        return super().decode(layers, x)


class Flux2VaeEncoder(Flux2Vae, VaeEncoder):
    """The encoder gives only the mean, since no pipeline of FLUX.2 samples."""

    reference = replace(VaeEncoder.reference, run=_run_encoder)

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        op, unpatched = layers.op, self.config.latent_channels
        x = self.encode(layers, layers.graph.input("sample", sizes.pixels(3, self.downscale)))
        with layers.inside(self.skeleton.bn, precise=True):
            x = op("SpaceToDepth", op("Slice", x, [0], [unpatched], [1]), blocksize=_PATCH)
            by_channel = np.arange(self.channels).reshape(-1, unpatched).T.ravel()
            mean, deviation = self.statistics(layers)
            x = op("Div", op("Sub", op("Gather", x, by_channel, axis=1), mean), deviation)
        layers.graph.output("latent_sample", x, sizes.latents(self.channels))
