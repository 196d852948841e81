"""Qwen3-VL's vision encoder, which turns an image into tokens for the language model."""

import math
from typing import Any

import numpy as np
import torch
import transformers

from ortdiffusion.arrays import Array
from ortdiffusion.errors import ModelError
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.layers.rotary import Rotate, Rotation, grid_angles, signed
from ortdiffusion.export.models.qwen_image.text import Qwen3VLPart
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.reference import TorchReference, TorchTensors
from ortdiffusion.export.networks.text_encoder import by_token
from ortdiffusion.export.sources.source import Source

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


def image_settings(source: Source) -> dict[str, Any]:
    """Return the image processor's config, which newer models keep inside the processor's."""
    joint = source.read_json(_JOINT_FILE) if _JOINT_FILE in source.files else {}
    own = source.read_json(_SETTINGS_FILE) if _SETTINGS_FILE in source.files else {}
    if not (settings := joint.get("image_processor") or own):  # as for the encoder's folder alone
        return dict(_SETTINGS)
    defaults = transformers.Qwen2VLImageProcessorPil().to_dict()
    return {**{name: defaults[name] for name in _SETTINGS}, **settings}


def _run(module: Module, inputs: TorchTensors) -> TorchTensors:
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
    reference = TorchReference(_run, {"image": _example_images}, comparable=by_token)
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
        with graph.scope(precise=True):
            graph.output(
                "image_features", x, [sizes.batch, sizes.tokens(_MERGE), self.feature_width]
            )

    def _rotation(self, layers: Layers, sides: str) -> Rotate:
        own = type(self.skeleton.rotary_emb)(self.config).inv_freq.numpy()
        rows, columns = (signed(np.kron(axis, own), False) for axis in np.eye(2))
        angles = grid_angles(layers, sides, (rows, columns))
        return Rotation(layers, angles, len(rows), interleaved=False)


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
    op, attention = layers.op, block.attn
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
        return op("Add", x, _feed_forward(layers, block.mlp, attention.config.hidden_act, h))


def _merged(layers: Layers, merger: Module, x: str, sides: str) -> str:
    """Return one token for each square of patches."""
    op = layers.op
    with layers.inside(merger):
        x = x if merger.use_postshuffle_norm else layers.layer_norm(merger.norm, x)
        rows, columns = layers.chunks(op("Div", sides, _MERGE), [1, 1])
        x = layers.graph.reshape(x, 0, rows, _MERGE, columns, -1)
        x = op("Reshape", op("Transpose", x, perm=[0, 1, 3, 2, 4]), [0, -1, merger.hidden_size])
        x = layers.layer_norm(merger.norm, x) if merger.use_postshuffle_norm else x
        return _feed_forward(layers, merger, "gelu", x)


def _feed_forward(layers: Layers, module: Module, activation: str, x: str) -> str:
    x = layers.activation(activation, layers.linear(module.linear_fc1, x))
    return layers.linear(module.linear_fc2, x)
