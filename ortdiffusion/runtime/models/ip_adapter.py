"""IP-Adapter (Ye et al. 2023): each cross-attention of a UNet also attends to an image."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ortdiffusion.arrays import Tensors, Values
from ortdiffusion.manifest import IMAGE_ENCODER, KEYS_AND_VALUES
from ortdiffusion.onnxgraph import FLOAT
from ortdiffusion.onnxgraph.wiring import attributes_of
from ortdiffusion.runtime.adapters.lora import Shapes
from ortdiffusion.runtime.model import Model
from ortdiffusion.runtime.models.family import AddOnGroup, AddOnUse, Rows, misfit
from ortdiffusion.runtime.safety import clip_input

if TYPE_CHECKING:
    from ortdiffusion.onnxgraph.editor import Additions, GraphEditor

_CLIP_MEAN = np.array([0.48145466, 0.4578275, 0.40821073], np.float32)[:, None, None]
_CLIP_DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711], np.float32)[:, None, None]
_BLOCKS = ("down_blocks", "up_blocks", "mid_block")  # in the order that adapters number layers
_QUERY, _OUT = ".attn2.to_q", ".attn2.to_out.0"


class IpAdapters(AddOnGroup):
    field, image_field = "ip_adapter", "ip_image"
    _encoded: Sequence[Tensors] = ()  # each adapter's keys and values, which serve every pass

    @staticmethod
    def edit(model: Model, exports: Sequence[Model]) -> "_AttendToImages":
        model.check_takes_adapters(model.denoiser)
        blocks = blocks_of(model.weights()[model.denoiser].layer_shapes())
        own = model.manifest.parts[model.denoiser].interface["encoder_hidden_states"]
        interfaces = [export.manifest.parts[KEYS_AND_VALUES].interface for export in exports]
        for export, sizes in zip(exports, interfaces, strict=True):
            widths = {name: width for name, width in sizes.items() if name.startswith("key_")}
            if sizes["width"] != own:
                reason = f"it is for prompts of {sizes['width']} channels, not {own}"
                raise misfit(model, export, reason)
            if len(widths) != len(blocks):
                reason = f"it is for {len(widths)} cross-attention layers, not {len(blocks)}"
                raise misfit(model, export, reason)
            if widths != {f"key_{number}": block.width for number, block in enumerate(blocks)}:
                raise misfit(model, export, "their layers' widths differ")
        return _AttendToImages(blocks, tuple(sizes["tokens"] for sizes in interfaces))

    def prepare(self) -> None:
        self._encoded = self._encoded or list(map(_encode, self.uses))

    def feed(self, rows: Rows, inputs: Tensors, scales: tuple[float, ...]) -> Values:
        return rows.once(self._scaled, scales)

    def _scaled(self, rows: Rows, scales: tuple[float, ...]) -> Values:
        order = list(map(int, rows.are_negative))
        return {
            _input_name(adapter, name): both[order] * (scale if "value" in name else 1)
            for adapter, (outputs, scale) in enumerate(zip(self._encoded, scales, strict=True))
            for name, both in outputs.items()
        }


class _Block(NamedTuple):
    """A transformer block of the UNet."""

    name: str
    width: int


@dataclass(frozen=True)
class _AttendToImages:
    blocks: tuple[_Block, ...]
    tokens: tuple[int, ...]  # of each adapter

    def apply(self, editor: "GraphEditor") -> None:
        added, sites = editor.added, editor.sites
        numbers = {block.name + _QUERY: number for number, block in enumerate(self.blocks)}
        queries = {site.y: site for layer, site in sites.items() if layer in numbers}
        heads = _head_counts(editor, list(queries))
        for site in queries.values():
            number = numbers[site.layer]
            # In fp32, since fp16's ranges were measured without these keys.
            query = added.cast(site.y, site.y_type, FLOAT)
            total = self._attend(added, number, query, heads[site.y])
            out = sites[self.blocks[number].name + _OUT]
            editor.add_to(out.x, added.cast(total, FLOAT, out.x_type))

    def _attend(self, added: "Additions", number: int, query: str, heads: int) -> str:
        """Return the sum of an attention for each adapter. Its scale is in its values."""
        op, width = added.op, self.blocks[number].width

        def by_head(x: str, order: list[int]) -> str:
            return op("Transpose", op("Reshape", x, [0, 0, heads, width // heads]), perm=order)

        query = by_head(query, [0, 2, 1, 3])
        root = op("Sqrt", op("Cast", [width // heads], to=FLOAT))
        results = []
        for adapter, tokens in enumerate(self.tokens):
            key, value = (
                added.input(_input_name(adapter, f"{kind}_{number}"), ["ip.batch", tokens, width])
                for kind in ("key", "value")
            )
            scores = op("MatMul", query, by_head(op("Div", key, root), [0, 2, 3, 1]))
            results.append(op("MatMul", op("Softmax", scores), by_head(value, [0, 2, 1, 3])))
        total = op("Transpose", reduce(partial(op, "Add"), results), perm=[0, 2, 1, 3])
        return op("Reshape", total, [0, 0, width])


def _input_name(adapter: int, output: str) -> str:
    return f"ip.{adapter}.{output}"


def _head_counts(editor: "GraphEditor", queries: Sequence[str]) -> dict[str, int]:
    """Follow each query to its attention, since only that says how many heads there are."""
    origins, heads = {query: query for query in queries}, dict[str, int]()
    for node in editor.wiring.nodes:
        if not node.input or (query := origins.get(node.input[0])) is None:
            continue
        if node.op_type == "MultiHeadAttention":
            heads[query] = attributes_of(node)["num_heads"].i
        elif node.op_type == "Reshape":  # to [batch, tokens, heads, width]
            heads[query] = int(np.frombuffer(editor.initializers[node.input[1]].raw_data, "<i8")[2])
        else:
            origins[node.output[0]] = query
    return heads


def blocks_of(layers: Shapes) -> tuple[_Block, ...]:
    """Return a UNet's transformer blocks, in the order of an adapter's layers."""
    return tuple(
        _Block(layer.removesuffix(_QUERY), shape[0])
        for start in _BLOCKS
        for layer, shape in layers.items()
        if layer.startswith(start) and layer.endswith(_QUERY)
    )


def _encode(use: AddOnUse) -> Tensors:
    """Return the keys and values, with a row for the prompt and one for the negative prompt."""
    sizes = use.export.manifest.parts[IMAGE_ENCODER].interface
    pixels = (clip_input(use.image, sizes["image_size"]) - _CLIP_MEAN) / _CLIP_DEVIATION
    # As in training, "no image" is zero pixels for plus, and else a zero embedding.
    if "tokens" in sizes:
        pixels = np.concatenate([pixels, np.zeros_like(pixels)])
    features = use.export.run(IMAGE_ENCODER, {"pixel_values": pixels})["features"]
    if "tokens" not in sizes:
        features = np.concatenate([features, np.zeros_like(features)])
    return use.export.run(KEYS_AND_VALUES, {"features": features})
