"""Calling a transformer that takes the prompt and the image as two streams of tokens."""

from collections.abc import Callable, Mapping

import numpy as np

from ortdiffusion.arrays import Array, Tensors
from ortdiffusion.runtime.adapters.keys import Spell, from_table, in_blocks
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models.family import Canvas, Conditions, check_static_length
from ortdiffusion.runtime.sampling.schedules import FLOW_TIMESTEPS

# This layer gives the shift and then the scale, and diffusers' gives the scale first.
_FINAL_MODULATION = "final_layer.adaLN_modulation.1"
_ENDS = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    _FINAL_MODULATION: "norm_out.linear",
    "final_layer.linear": "proj_out",
}
_DOUBLE = {
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "img_attn.proj": "attn.to_out.0",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
    "txt_attn.proj": "attn.to_add_out",
}
_SINGLE = {"norm.query_norm": "attn.norm_q", "norm.key_norm": "attn.norm_k"}


def token_conditions(
    model: Model, rows: list[Tensors], canvas: Canvas, frame_of: Callable[[int], int]
) -> Conditions:
    """Return the calls for these rows, with the references' tokens after the image's.

    `frame_of` gives a reference's place on the first rotary axis, by its number from 1.
    """
    check_static_length(model, rows)
    interface = model.manifest.parts[model.denoiser].interface
    side, shape = interface["patch_size"], model.latent_shape(canvas.size)
    grids = [(0, shape), *((frame_of(n), r.shape[1:]) for n, r in enumerate(canvas.references, 1))]
    ids = np.concatenate([_ids(*grid, side, interface["img_ids"]) for grid in grids], 1)
    appended = [_packed(latents, side) for latents in canvas.references]

    def inputs(x: Array, timestep: float) -> Tensors:
        time = np.array([timestep], np.float32) / FLOW_TIMESTEPS
        return {"hidden_states": np.concatenate([_packed(x, side), *appended], 1), "timestep": time}

    rows = [row | {"img_ids": ids} for row in rows]
    return Conditions(rows, inputs, lambda outputs: _unpacked(outputs["sample"], shape, side))


def black_forest_names(
    ends: Mapping[str, str], double: Mapping[str, str], single: Mapping[str, str]
) -> Spell:
    """Add a family's own names: those outside the blocks, and those in each kind of block."""
    table = {
        **_ENDS,
        **ends,
        **in_blocks("double_blocks", "transformer_blocks", {**_DOUBLE, **double}),
        **in_blocks("single_blocks", "single_transformer_blocks", {**_SINGLE, **single}),
    }
    return from_table(table, swapped=[_FINAL_MODULATION])


def _ids(frame: int, shape: tuple[int, ...], side: int, axes: int) -> Array:
    """Return each token's frame, row and column, and zero on any further axis."""
    grid = np.indices((shape[1] // side, shape[2] // side)).reshape(2, -1)
    ids = np.zeros((1, grid.shape[1], axes), np.float32)
    ids[..., 0], ids[..., 1:3] = frame, grid.T
    return ids


def _packed(latents: Array, side: int) -> Array:
    """Return a token for each patch, row by row. Its values run by channel, row and column."""
    batch, channels, height, width = latents.shape
    patches = latents.reshape(batch, channels, height // side, side, width // side, side)
    return patches.transpose(0, 2, 4, 1, 3, 5).reshape(batch, -1, channels * side**2)


def _unpacked(tokens: Array, shape: tuple[int, ...], side: int) -> Array:
    """Return the latents of the first tokens. The references' outputs are dropped."""
    channels, rows, columns = shape[0], shape[1] // side, shape[2] // side
    patches = tokens[:, : rows * columns].reshape(-1, rows, columns, channels, side, side)
    return patches.transpose(0, 3, 1, 4, 2, 5).reshape(-1, *shape)
