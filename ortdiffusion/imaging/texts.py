"""Which of an image's texts may be passed on: only the records of how it was generated.

Any other may hold a place, a time or a name, as XMP, IPTC and ImageMagick's raw profiles do.
"""

from collections.abc import Mapping
from typing import Any

_RECORDS = (
    "ortdiffusion",
    *("parameters", "postprocessing", "extras", "fooocus_scheme"),  # the web UI and its kin
    *("prompt", "workflow"),  # ComfyUI
    *("invokeai_metadata", "invokeai_graph", "invokeai_workflow", "sd-metadata", "Dream"),
)
_NOVEL_AI = ("Software", "Source", "Title", "Description", "Comment")
_EASY_DIFFUSION = (
    *("negative_prompt", "seed", "width", "height", "num_inference_steps", "guidance_scale"),
    *("sampler_name", "prompt_strength", "clip_skip", "lora_alpha", "use_lora_model"),
    *("use_stable_diffusion_model", "use_vae_model"),
)
# Records under names that others use too: the text that tells the program, its sign, and the names.
_SIGNED = (
    ("Software", "NovelAI", _NOVEL_AI),
    ("Description", "Job ID:", ("Description",)),  # Midjourney
    ("use_stable_diffusion_model", "", _EASY_DIFFUSION),
)


def record_texts(info: Mapping[Any, Any]) -> dict[str, str]:
    """Return the generation records among an image's texts, which have their names in a PNG."""
    texts = {name: text for name, text in info.items() if isinstance(text, str) and text}
    known = set(_RECORDS).union(
        *(names for name, sign, names in _SIGNED if name in texts and sign in texts[name])
    )
    return {name: text for name, text in texts.items() if name in known}
