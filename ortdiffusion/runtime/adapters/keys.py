"""The names that trainers give to a model's layers. They are compared with `_` in place of `.`.

A key is any wrapper, a layer's name and a tensor's name. The layer is the longest known ending.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

_BLOCK_NUMBER = re.compile(r"(?<=blocks\.)\d+")
DENOISER, ANY_ENCODER, OTHER_NETWORK = "the denoiser", "a text encoder", "another network"
# Several networks have the same layers, so a word for one, anywhere in a key, rules out the rest.
# The first row that matches counts, since an encoder may have a `transformer` inside it.
_NETWORKS = {
    network: re.compile(rf"(?<![^_])(?:{words})(?![^_])", re.IGNORECASE)
    for network, words in {
        OTHER_NETWORK: "control(?:_?nets?)?|vae|first_stage_model|decoder|vision|visual"
        "|image_encoder|discriminator|prior|(?:te|text_encoder)_?[4-9]",
        # Kohya's trainer numbers FLUX.1's T5 as in SD 3.
        "text_encoder_2": "(?:te|text_encoder)_?(?:2|3|two)|clip_g",
        "text_encoder": "(?:te|text_encoder)1?|clip_[lh]",
        ANY_ENCODER: "text_encoders|(?:text|language|cond_stage)_model|conditioner",
        DENOISER: "unet|dit|diffusion_model|transformer(?!_blocks)",
    }.items()
}
# A numbered block belongs to the layer's name, and is never a part of its wrapper.
_BLOCK = re.compile(
    r"(?<![^_])(?:single_transformer_blocks|(?<!text_)encoder_layers|blocks?|layers|refiner)_\d"
)
# torch.compile, FSDP and gradient checkpointing put these around single blocks too.
_INSIDE = re.compile(r"(?<![^._])_(?:orig_mod|[a-z]+_wrapped_module)[._]")
# The classes that PEFT's config may name, the longer first.
ENCODER_CLASSES = {"CLIPTextModelWithProjection": "text_encoder_2", "CLIPTextModel": "text_encoder"}
# In an embedding's file, these keys name an encoder, or none. Any other key is itself the word.
EMBEDDING_KEYS = {"emb_params": None, "clip_l": "text_encoder", "clip_g": "text_encoder_2"}
BUNDLED = "bundle_emb."  # before the keys of an embedding in a LoRA's file
_ADAPTER = r"(?:\.(?!(?:weight|bias)$)[^.]+)?"  # PEFT may leave the adapter's name in the keys
_TENSORS = {
    "down": rf"(?:lora_down|lora_A{_ADAPTER}|lora\.down|lora_linear_layer\.down|down)\.weight",
    "up": rf"(?:lora_up|lora_B{_ADAPTER}|lora\.up|lora_linear_layer\.up|up)\.weight",
    "up_bias": rf"lora_B{_ADAPTER}\.bias",
    "mid": r"lora_mid\.weight",
    "magnitude": rf"lora_magnitude_vector{_ADAPTER}(?:\.weight)?|magnitude",
    "diff": "diff|w_norm",
    "diff_b": "diff_b|b_norm",
    **{name: name for name in ("alpha", "scale", "dora_scale")},
    **{
        f"{kind}_{end}": f"{kind}_{end}{_ADAPTER}"
        for kind, own in (("hada", ["t1"]), ("lokr", ["w1", "w2"]))
        for end in ("w1_a", "w1_b", "w2_a", "w2_b", "t2", *own)
    },
}
_KEY = re.compile(rf"(?P<owner>.+?)\.(?:{'|'.join(f'(?P<{n}>{p})' for n, p in _TENSORS.items())})")
_MAX_KEY_LENGTH = 400
USE_SUPPORTED = "Use a LoRA, a DoRA, a LoHa or a LoKr."
UNSUPPORTED_KINDS = {
    "an OFT": r"\.(oft_blocks|oft_diag|oft_R|boft_R)\b",
    "an IA3": r"\.(on_input|ia3_l)\b",
    "a GLoRA": r"\.a1\.weight$",
}


class Spelling(NamedTuple):
    """Another program's layer."""

    name: str
    layers: list[str]  # diffusers' layers, whose outputs it has one after another
    is_swapped: bool = False  # whether the two halves of its outputs have changed places


Spell: TypeAlias = Callable[[Collection[str]], Iterable[Spelling]]  # given all of diffusers' layers


@dataclass(frozen=True)
class Naming:
    """How to recognise a family's LoRAs, and the other names that they give to its layers."""

    title: str
    # A pattern for the start of layers that only this family has, with `_` in place of `.`.
    mark: str
    spellings: Spell = lambda layers: ()
    # Patterns for layers that another family has too, with their outputs for each input here.
    proportions: Mapping[str, int] = field(default_factory=dict)
    # Patterns for the keys of adapters that can't be applied, by what such a file is.
    unsupported: Mapping[str, str] = field(default_factory=dict)
    # The titles of its models that have the same layers, by the width of their prompt embeddings.
    by_prompt_width: Mapping[int, str] = field(default_factory=dict)

    def recognises(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Return whether one of these layers, wrapped or not, is surely this family's.

        A shape may be empty.
        """
        return any(re.search(rf"(?:^|_)(?:{self.mark})", name) for name in shapes) or any(
            re.search(rf"(?:^|_){pattern}$", name) and shape and shape[0] == outputs * shape[1]
            for pattern, outputs in self.proportions.items()
            for name, shape in shapes.items()
        )


class ParsedKey(NamedTuple):
    owner: str  # the key without its tensor's name: any wrapper, then a layer's name
    tensor: str  # one of `_TENSORS`


class LoraTarget(NamedTuple):
    """The layers of the model that one layer of a LoRA changes."""

    part: str
    layers: list[str]  # a fused layer has several
    is_swapped: bool = False  # see `Spelling`
    is_own_name: bool = True


class LayerMatch(NamedTuple):
    """A key's owner, split into its wrapper and a layer that the model has."""

    wrapper: str
    layer: str  # as the key spells it
    target: LoraTarget

    @property
    def is_in_block(self) -> bool:
        return bool(_BLOCK.search(self.layer))


class LayerIndex:
    """A model's layers, under every name that they may have. `naming` is that of its family."""

    def __init__(
        self,
        layers: Mapping[str, Collection[str]],
        text_encoders: Collection[str],
        naming: Naming | None,
    ) -> None:
        self._encoders = text_encoders
        self._targets: dict[str, dict[str, LoraTarget]] = defaultdict(dict)  # by name and part
        for part, names in layers.items():
            family = naming.spellings(names) if naming and part not in text_encoders else ()
            for name, parts, is_swapped in (*family, *_processors(names)):
                target = LoraTarget(part, parts, is_swapped, is_own_name=False)
                self._targets[flat(name)][part] = target
            for name in names:
                bare = flat(name.removeprefix("text_model."))
                self._targets[bare][part] = LoraTarget(part, [name])

    def find(self, owner: str) -> list[LayerMatch]:
        """Return the layer that a key's owner ends in, in each network that the key allows."""
        dotted = _INSIDE.sub("", owner)
        name, network = flat(dotted), network_in(owner)
        start = _longest_ending(name, self._targets)
        if start is None or _is_sibling(dotted[:start], dotted[start:]):
            return []
        return [
            LayerMatch(wrapper=name[:start], layer=name[start:], target=target)
            for part, target in self._targets[name[start:]].items()
            if network in (None, *self.networks_of(part))
        ]

    def networks_of(self, part: str) -> tuple[str, ...]:
        """Return the results of `network_in` that stand for this part."""
        return (part, ANY_ENCODER) if part in self._encoders else (DENOISER,)

    def resemble(self, names: Collection[str]) -> bool:
        """Return whether one of these flat names is a layer's, but for its numbers."""
        known = {re.sub(r"\d+", "0", name) for name in self._targets}
        return any(_longest_ending(re.sub(r"\d+", "0", n), known) is not None for n in names)


def in_blocks(stack: str, own_stack: str, table: Mapping[str, str]) -> dict[str, str]:
    """Return a table for `from_table`, given one for the inside of each block of a stack."""
    return {
        f"{stack}.#.{name}": " ".join(f"{own_stack}.#.{layer}" for layer in layers.split())
        for name, layers in table.items()
    }


def from_table(table: Mapping[str, str], swapped: Collection[str] = ()) -> Spell:
    """Return the spellings in a table, which has diffusers' layers for each name.

    Spaces separate the layers, and `#` stands for a block's number.
    """

    def spellings(layers: Collection[str]) -> Iterator[Spelling]:
        numbers = sorted({match[0] for layer in layers if (match := _BLOCK_NUMBER.search(layer))})
        for name, own in table.items():
            for number in numbers if "#" in name else [""]:
                parts = own.replace("#", number).split()
                if all(part in layers for part in parts):
                    yield Spelling(name.replace("#", number), parts, name in swapped)

    return spellings


def parse_key(key: str) -> ParsedKey | None:
    match = _KEY.fullmatch(key) if len(key) <= _MAX_KEY_LENGTH else None
    return ParsedKey(match["owner"], match.lastgroup) if match and match.lastgroup else None


def network_in(name: str) -> str | None:
    """Return the network that a name says it is for: a text encoder's part, or a kind."""
    name = flat(name)
    return next((network for network, words in _NETWORKS.items() if words.search(name)), None)


def scales_of(key: str) -> set[str]:
    """Return the keys that may hold the scale of an fp8 tensor."""
    return {f"{key}_scale", f"{key.removesuffix('.weight')}.scale_weight"}


def flat(name: str) -> str:
    return name.replace(".", "_")


def _longest_ending(name: str, known: Container[str]) -> int | None:
    """Return where the longest known ending starts, if it has all of the name's blocks."""
    last = block.start() if (block := _BLOCK.search(name)) else len(name)
    starts = (0, *(at + 1 for at, mark in enumerate(name[:last]) if mark == "_"))
    return next((start for start in starts if name[start:] in known), None)


def _is_sibling(wrapper: str, layer: str) -> bool:
    """Return whether the cut splits a denoiser's own module, as in `unet.extra_mid_block.0`."""
    parents = wrapper.split(".")[-2:-1]
    is_split = "." in layer and wrapper.endswith("_")
    return is_split and any(map(_NETWORKS[DENOISER].fullmatch, parents))


def _processors(layers: Collection[str]) -> Iterator[Spelling]:
    """Yield the attention processors, as diffusers saved them before PEFT."""
    for layer in layers:
        name = layer.removeprefix("text_model.")
        if match := re.fullmatch(r"(.+)\.(?:to_(q|k|v|out)(?:\.0)?|(q|k|v|out)_proj)", name):
            inside = f"processor.to_{match[2]}" if match[2] else f"to_{match[3]}"
            yield Spelling(f"{match[1]}.{inside}_lora", [layer])
