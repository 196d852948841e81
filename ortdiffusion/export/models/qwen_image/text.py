"""Qwen3-VL: a vision encoder that turns images into tokens, and the language model after it."""

import dataclasses
import math
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import transformers

from ortdiffusion.arrays import Array
from ortdiffusion.errors import InputError, ModelError
from ortdiffusion.export.layers import Layers, Module, Rotate
from ortdiffusion.export.layers.rotary import Rotation, angles_at, grid_angles, signed
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.blocks import feed_forward
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.qwen3 import check_plain_rotary, decoder_layer
from ortdiffusion.export.networks.reference import TorchReference, TorchTensors
from ortdiffusion.export.networks.text_encoder import LanguageModel, by_token
from ortdiffusion.export.precision.methods import LARGE_ENCODER
from ortdiffusion.export.sources.matching import Alias
from ortdiffusion.export.sources.source import Component, Source
from ortdiffusion.manifest import Tokenization
from ortdiffusion.onnxgraph.builder import FLOAT, INT32

# diffusers' pipeline has these, whatever the chat template says.
_INSTRUCTION = "Comprehend and analyze the provided prompt."
_PREFIX = f"<|im_start|>system\n{_INSTRUCTION}<|im_end|>\n<|im_start|>user\n"
_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n"
_LEAST_PROMPT = 16  # tokens, which validation's and calibration's prompts fit in
_EXAMPLE_IMAGE = slice(20, 24)
# The denoiser puts four latents in place of each token, so these can't differ.
_PATCH, _MERGE = 16, 2
_SETTINGS: dict[str, Any] = {
    "patch_size": _PATCH,
    "merge_size": _MERGE,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
    "do_normalize": True,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
}
_SETTINGS_FILE = "processor/preprocessor_config.json"
_JOINT_FILE = "processor/processor_config.json"


class Qwen3VLPart(Network):
    """One of the two networks in Qwen3-VL's files."""

    class_names = ("Qwen3VLForConditionalGeneration", "Qwen3VLModel")
    methods = LARGE_ENCODER
    is_large = True
    prefix: str  # of its tensors there

    @cached_property
    def whole_config(self) -> Any:
        return self.transformers_config(transformers.Qwen3VLConfig)

    @property
    def feature_count(self) -> int:
        """The features of an image's token: an embedding, and one for each of the first layers."""
        return 1 + len(self.whole_config.vision_config.deepstack_visual_indexes)

    @property
    def feature_width(self) -> int:
        return self.feature_count * int(self.whole_config.text_config.hidden_size)

    def stored_names(self, name: str) -> list[str]:
        return [self.prefix + name, f"model.{self.prefix}{name}"]

    def other_names(self, name: str) -> list[Alias]:
        # ComfyUI's files have the language model at the top.
        return [Alias((self.prefix + name).removeprefix(QwenImageText.prefix))]


class QwenImageText(Qwen3VLPart, LanguageModel):
    """The last layer's state, before the final norm. A static graph takes no images."""

    prefix = "language_model."
    tokenizer_class = "Qwen2Tokenizer"
    length = 2048  # diffusers has no limit, and the denoiser keeps a megabyte for each token
    always_pads = False
    has_attention_bias = True
    foreign_prefixes = unread_prefixes = ("norm.",)
    unused_tensors = (r"^visual\.", r"^lm_head\.weight$", "^logit_scale$")
    odd_sizes = Sizes(batch=3, sequence=37)

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        if self.tokenizer_folder != component.folder:
            self.tokenizer_folder = component.folder.with_name("processor")
        run = partial(_run_text, self.feature_count)
        self.reference = self.make_reference(
            run, image_mask=_example_mask, position_ids=_example_positions
        )

    def make_skeleton(self) -> Module:
        check_plain_rotary(self, self.whole_config.text_config)
        return transformers.Qwen3VLTextModel(self.whole_config.text_config)

    def interface(self) -> dict[str, int]:
        return {"prompt_embeds": self.config.hidden_size, "image_features": self.feature_width}

    def check_sequence_length(self, length: int) -> None:
        least = len(self.tokenizer(_PREFIX + _SUFFIX).input_ids) + _LEAST_PROMPT
        if not least <= length <= self.length:
            raise InputError(
                f"The sequence length is {length}, and counts the chat template's tokens too. "
                f"Use one from {least} to {self.length}.",
                field="sequence_length",
            )

    def tokenization(self, folder: str, static_length: int | None) -> Tokenization:
        return dataclasses.replace(
            super().tokenization(folder, static_length),
            prefix=_PREFIX,
            suffix=_SUFFIX,
            keeps_suffix=True,
            dropped=self._instruction_length,
        )

    @cached_property
    def _instruction_length(self) -> int:
        tokenizer = self.tokenizer
        turn = {"role": "system", "content": [{"type": "text", "text": _INSTRUCTION}]}
        with self.reading_chat_template():
            text = tokenizer.apply_chat_template([turn], tokenize=False)
            if not (text and _PREFIX.startswith(text)):
                raise ValueError("it writes a system turn in another way than Qwen-Image's")
        return len(tokenizer(text).input_ids)

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, op, config = layers.graph, layers.op, self.config
        tokens = [sizes.batch, sizes.sequence]
        ids = graph.input("input_ids", tokens, INT32)
        x, axes = layers.embedding(self.skeleton.embed_tokens, ids), self._axis_frequencies()
        additions: list[str] = []
        if sizes.is_static:
            order = op("Cast", layers.count_to(graph.shape(ids, 1, 2)), to=FLOAT)
            angles = op("Mul", op("Unsqueeze", order, [0, 2]), sum(axes))
        else:
            positions = graph.input("position_ids", [*tokens, 3], precise=True)
            angles = angles_at(layers, positions, axes)
            mask = op("Unsqueeze", graph.input("image_mask", tokens), [2])
            features = graph.input("image_features", [*tokens, self.feature_width], precise=True)
            widths = [config.hidden_size] * self.feature_count
            images, *additions = (op("Mul", v, mask) for v in layers.chunks(features, widths))
            x = op("Add", op("Mul", x, op("Sub", 1.0, mask)), images)
        rotate = Rotation(layers, angles, config.head_dim, interleaved=False)
        bias = layers.causal_bias(ids, heads=1)
        for number, layer in enumerate(self.skeleton.layers):
            x = decoder_layer(layers, layer, x, rotate, bias)
            x = op("Add", x, additions[number]) if number < len(additions) else x
        with graph.scope(precise=True):  # without a norm, it may be beyond fp16's range
            graph.output("prompt_embeds", x, [*tokens, config.hidden_size])

    def _axis_frequencies(self) -> list[Array]:
        """Return the frequencies of frames, rows and columns, which take turns."""
        rotary = type(self.skeleton.rotary_emb)(self.config)
        frequencies = rotary.inv_freq.numpy()
        turn, axis = np.divmod(np.arange(len(frequencies)), 3)
        axis[turn >= np.take(rotary.mrope_section, axis)] = 0
        return [signed(frequencies * (axis == own), False) for own in range(3)]


def _run_vision(module: Module, inputs: TorchTensors) -> TorchTensors:
    patchify = transformers.Qwen2VLImageProcessorPil().patchify
    frames = module.config.temporal_patch_size
    images = [patchify(image.numpy(), _PATCH, _MERGE, frames) for image in inputs["image"]]
    patches = torch.from_numpy(np.concatenate([image[0] for image in images]))
    result = module(patches, torch.tensor([[1, *image[1:]] for image in images]))
    features = torch.cat([result.pooler_output, *result.deepstack_features], 1)
    return {"image_features": features.unflatten(0, (len(images), -1))}


def _example_images(shape: list[int], rng: np.random.Generator) -> Array:
    """Return squares of colour under grain, which is nearer to a real image than noise is."""
    batch, channels, height, width = shape
    coarse = rng.uniform(-0.8, 0.8, (batch, channels, height // 32, width // 32))
    return (coarse.repeat(32, 2).repeat(32, 3) + rng.uniform(-0.2, 0.2, shape)).astype("f4")


class Qwen3Vision(Qwen3VLPart):
    """The patches stay in rows, and are grouped in squares only where they are merged."""

    role = "vision"
    prefix = "visual."
    unused_tensors = (r"^(language_model|embed_tokens|layers|norm|lm_head)\.", "^logit_scale$")
    reference = TorchReference(_run_vision, {"image": _example_images}, comparable=by_token)
    odd_sizes = Sizes(batch=2, latent_height=10, latent_width=6)

    def make_skeleton(self) -> Module:
        config, settings = self.whole_config.vision_config, image_settings(self.component.source)
        own = {"patch_size": config.patch_size, "merge_size": config.spatial_merge_size}
        for name, value in (*own.items(), *settings.items()):
            if name in _SETTINGS and not np.array_equal(value, _SETTINGS[name]):
                raise ModelError(
                    f"The configs of {self.component.source.label} give images {name}={value!r}, "
                    f"and Qwen-Image needs {_SETTINGS[name]!r}. Correct or restore them."
                )
        return transformers.Qwen3VLVisionModel(config)

    def interface(self) -> dict[str, int]:
        return {"image_features": self.feature_width}

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, op, model = layers.graph, layers.op, self.skeleton
        with graph.scope("embedding", precise=True):
            x = _embed_patches(layers, model, graph.input("image", sizes.pixels(3, _PATCH)))
            sides = graph.shape(x, 2, 4)
            x = op("Add", x, _positions(layers, model, sides))
            x = op("Transpose", op("Reshape", x, [0, 0, -1]), perm=[0, 2, 1])
            rotate = self._rotation(layers, sides)
        mergers = dict(
            zip(model.deepstack_visual_indexes, model.deepstack_merger_list, strict=True)
        )
        additions = []
        for number, block in enumerate(model.blocks):
            x = _block(layers, block, x, rotate)
            if number in mergers:
                additions.append(_merged(layers, mergers[number], x, sides))
        x = op("Concat", _merged(layers, model.merger, x, sides), *additions, axis=2)
        dimensions = [sizes.batch, sizes.tokens(_MERGE), self.feature_width]
        with graph.scope(precise=True):
            graph.output("image_features", x, dimensions)

    def _rotation(self, layers: Layers, sides: str) -> Rotate:
        own = type(self.skeleton.rotary_emb)(self.config).inv_freq.numpy()
        rows, columns = (signed(np.kron(axis, own), False) for axis in np.eye(2))
        angles = grid_angles(layers, sides, (rows, columns))
        return Rotation(layers, angles, len(rows), interleaved=False)


def whole_model(encoder: QwenImageText, language_model: Module) -> Module:
    """Return the model that diffusers' pipeline calls, with no weights but the language model's."""
    with torch.device("meta"):
        whole = transformers.Qwen3VLForConditionalGeneration(encoder.whole_config)
    whole.model.language_model, whole.lm_head = language_model, torch.nn.Identity()
    return whole.eval()


def image_settings(source: Source) -> dict[str, Any]:
    """Return the image processor's config, which newer models keep inside the processor's."""
    joint = source.read_json(_JOINT_FILE) if _JOINT_FILE in source.files else {}
    own = source.read_json(_SETTINGS_FILE) if _SETTINGS_FILE in source.files else {}
    if not (settings := joint.get("image_processor") or own):  # as for the encoder's folder alone
        return dict(_SETTINGS)
    defaults = transformers.Qwen2VLImageProcessorPil().to_dict()
    return {**{name: defaults[name] for name in _SETTINGS}, **settings}


def _embed_patches(layers: Layers, model: Module, image: str) -> str:
    """Embed a still image, which is the same in each frame, so the frames' weights are summed."""
    conv = model.patch_embed.proj
    name, weight = layers.take(conv, "weight")
    summed = weight.mapped(lambda values: values.sum(2), shape=(*weight.shape[:2], _PATCH, _PATCH))
    operands = layers.graph.weight(name, summed), layers.parameter(conv, "bias")
    return layers.op("Conv", image, *operands, kernel_shape=[_PATCH] * 2, strides=[_PATCH] * 2)


def _positions(layers: Layers, model: Module, sides: str) -> str:
    """Return the square table of learnt positions, stretched to these sides."""
    name, table = layers.take(model.pos_embed, "weight")
    shape = (1, table.shape[1], *[math.isqrt(table.shape[0])] * 2)
    table = table.mapped(lambda values: values.T.reshape(shape), shape=shape)
    return layers.op(
        "Resize",
        *(layers.graph.weight(name, table), "", "", layers.op("Concat", shape[:2], sides, axis=0)),
        mode="linear",
        coordinate_transformation_mode="align_corners",
    )


def _block(layers: Layers, block: Module, x: str, rotate: Rotate) -> str:
    op, attention, mlp = layers.op, block.attn, block.mlp
    heads, width = attention.num_heads, attention.head_dim

    def rotated(h: str) -> str:
        return op("Reshape", rotate(op("Reshape", h, [0, 0, heads, width])), [0, 0, -1])

    with layers.inside(block):
        h = layers.linear(attention.qkv, layers.layer_norm(block.norm1, x))
        query, key, value = layers.chunks(h, [attention.dim] * 3)
        query, key = rotated(query), rotated(key)
        with layers.inside(attention, precise=True):  # no norm bounds its scores
            h = layers.attention(query, key, value, heads, width)
        x = op("Add", x, layers.linear(attention.proj, h))
        h = layers.layer_norm(block.norm2, x)
        h = feed_forward(layers, mlp.linear_fc1, mlp.linear_fc2, h, attention.config.hidden_act)
        return op("Add", x, h)


def _merged(layers: Layers, merger: Module, x: str, sides: str) -> str:
    """Return one token for each square of patches."""
    op = layers.op
    with layers.inside(merger):
        x = x if merger.use_postshuffle_norm else layers.layer_norm(merger.norm, x)
        rows, columns = layers.chunks(op("Div", sides, _MERGE), [1, 1])
        x = layers.graph.reshape(x, 0, rows, _MERGE, columns, -1)
        x = op("Reshape", op("Transpose", x, perm=[0, 1, 3, 2, 4]), [0, -1, merger.hidden_size])
        x = layers.layer_norm(merger.norm, x) if merger.use_postshuffle_norm else x
        return feed_forward(layers, merger.linear_fc1, merger.linear_fc2, x, "gelu")


def _run_text(feature_count: int, module: Module, inputs: TorchTensors) -> TorchTensors:
    call = {"inputs_embeds": module.embed_tokens(inputs["input_ids"].long())}
    if "image_mask" in inputs:
        mask = inputs["image_mask"].bool()
        images, *additions = inputs["image_features"][mask].chunk(feature_count, 1)
        call["inputs_embeds"][mask] = images
        call["position_ids"] = inputs["position_ids"].long().movedim(2, 0)
        call |= {"visual_pos_masks": mask, "deepstack_visual_embeds": additions}
    with module.norm.register_forward_hook(lambda norm, given, result: given[0]):
        return {"prompt_embeds": module(**call, use_cache=False).last_hidden_state}


def _example_mask(shape: list[int], rng: np.random.Generator) -> Array:
    mask = np.zeros(shape, np.float32)
    mask[:, _EXAMPLE_IMAGE] = 1
    return mask


def _example_positions(shape: list[int], rng: np.random.Generator) -> Array:
    offsets = _example_mask(shape, rng) * rng.integers(-3, 3, shape)
    return np.asarray(offsets + np.arange(shape[1])[:, None], np.float32)
