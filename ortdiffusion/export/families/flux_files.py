"""The single files of FLUX.1, under Black Forest Labs' names or diffusers'."""

from dataclasses import replace

from ortdiffusion.errors import ModelError
from ortdiffusion.export.networks.dit.flux import FluxTransformer
from ortdiffusion.export.sources.single_file import Layout
from ortdiffusion.export.sources.weights.checkpoint import Checkpoint

_DEV_OR_KONTEXT = (
    "Nothing in %s tells FLUX.1-dev from Kontext, so it gets dev's defaults and takes no "
    "reference. For Kontext, add --config flux-kontext."
)


class _FluxLayout(Layout):
    def identify(self, denoiser: Checkpoint) -> Layout | None:
        first = denoiser.size_of("img_in", "x_embedder")
        last = denoiser.size_of("final_layer.linear", "proj_out")
        if not (first and last):  # such as SD 3, or a ControlNet
            return None
        if first != last:
            raise ModelError(
                f"{denoiser.label} takes a control picture's channels, as FLUX.1 Fill, Canny and "
                "Depth do, which isn't supported. Use FLUX.1 schnell, dev or Kontext."
            )
        is_guided = any(map(denoiser.has, ("guidance_in.", "time_text_embed.guidance_embedder.")))
        settings = {"_class_name": FluxTransformer.class_names[0], "guidance_embeds": is_guided}
        found = replace(self, settings=settings)
        dev = replace(found, title="FLUX.1-dev", preset="flux-dev", warning=_DEV_OR_KONTEXT)
        return dev if is_guided else found


FLUX_LAYOUT = _FluxLayout(
    title="FLUX.1-schnell",
    preset="flux-schnell",
    denoiser="transformer",
    mark="vector_in.in_layer.weight",
    other_marks=("time_text_embed.text_embedder.linear_1.weight",),
    prefixes={"text_encoder": "text_encoders.clip_l.", "text_encoder_2": "text_encoders.t5xxl."},
)
