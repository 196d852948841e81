"""CLIP: its text encoder, and the layers of its image encoder."""

from functools import partial
from typing import Any, ClassVar

import torch
import transformers

from ortdiffusion.errors import InputError
from ortdiffusion.export.layers import Layers, Module
from ortdiffusion.export.networks import Sizes, blocks
from ortdiffusion.export.networks.reference import TorchReference, TorchTensors
from ortdiffusion.export.networks.text_encoder import TextEncoder
from ortdiffusion.export.sources.checkpoint import StoredTensor
from ortdiffusion.export.sources.matching import Alias, fused_alias, replaced
from ortdiffusion.export.sources.source import Component
from ortdiffusion.messages import option
from ortdiffusion.onnxgraph import Site
from ortdiffusion.onnxgraph.builder import BOOL, INT32, INT64
from ortdiffusion.options import MAX_CLIP_SKIP
from ortdiffusion.runtime.adapters.branches import TOKEN_TABLE
from ortdiffusion.runtime.sampling.diffusers_configs import clip_layers_removed

STATES = ("last_hidden_state", "pooler_output", "penultimate_hidden_state")
STACKS = ("hidden_states", "normed_hidden_states")  # which only clip skip reads
PROJECTED = "text_embeds"
_OPEN_CLIP_NAMES = {
    "text_model.": "",
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.": "",
    "final_layer_norm.": "ln_final.",
    "encoder.layers.": "resblocks.",
    ".layer_norm": ".ln_",
    ".self_attn.": ".attn.",
    ".fc1.": ".c_fc.",
    ".fc2.": ".c_proj.",
}


class ClipText(TextEncoder):
    """CLIP's text encoder, of which a denoiser `reads` some outputs.

    The graph gives all the others too, unless `hidden_states` is off.
    """

    class_names = ("CLIPModel", "CLIPTextModel", "CLIPTextModelWithProjection")
    tokenizer_class = "CLIPTokenizer"
    own_options: ClassVar[tuple[str, ...]] = (*TextEncoder.own_options, "hidden_states")

    def __init__(
        self, component: Component, reads: tuple[str, ...] = STATES, hidden_states: bool = True
    ) -> None:
        self.projected, self._has_stacks = PROJECTED in reads, hidden_states
        self.outputs = (*STATES, *STACKS, PROJECTED) if hidden_states else reads
        super().__init__(component)
        count = self.config.num_hidden_layers
        self.unused_tensors = ("position_ids$", "^(logit_scale|attn_mask|vis(ual|ion))")
        if not self.projected:
            # SD 2's files keep the last layer, which its config leaves out.
            stack = r"(resblocks|encoder\.layers)" if clip_layers_removed(count) else "resblocks"
            self.unused_tensors += ("^text_projection", rf"{stack}\.{count}\.")
        if reads == ("penultimate_hidden_state",):
            last = (f"encoder.layers.{count - 1}.", "final_layer_norm.")
            self.unread_prefixes = (*last, *(f"text_model.{name}" for name in last))
            self.foreign_prefixes = () if hidden_states else self.unread_prefixes
        self.reference = TorchReference(
            partial(_run, self),
            {"input_ids": self.example_ids},
            loader_options={"config": self.config},
        )

    @property
    def length(self) -> int:
        return int(min(self.tokenizer.model_max_length, self.config.max_position_embeddings))

    @property
    def usual_tokens(self) -> int:
        return self.length

    def check_sequence_length(self, length: int) -> None:
        if not 3 <= length <= self.length:
            raise InputError(
                f"CLIP reads 3 to {self.length} tokens, not {length}. "
                f"Change {option('sequence_length')}.",
                field="sequence_length",
            )

    def make_skeleton(self) -> Module:
        config = transformers.CLIPTextConfig(**half_config(self.component, "text_config"))
        if self.projected:
            return transformers.CLIPTextModelWithProjection(config)
        return transformers.CLIPTextModel(config)

    def stored_names(self, name: str) -> list[str]:
        return [name, f"text_model.{name}", name.removeprefix("text_model.")]

    def other_names(self, name: str) -> list[Alias]:
        if name == "text_projection.weight":
            return [Alias("text_projection", StoredTensor.transposed)]
        name = replaced(name, _OPEN_CLIP_NAMES)
        return [fused_alias(name, ("q_proj.", "k_proj.", "v_proj."), "in_proj_")]

    def interface(self) -> dict[str, int]:
        config = self.config
        projection = {"projection": config.projection_dim} if self.projected else {}
        return {"width": config.hidden_size, **projection}

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, config = layers.graph, self.config
        model: Module = getattr(self.skeleton, "text_model", self.skeleton)
        ids = graph.input("input_ids", [sizes.batch, sizes.sequence], INT32)
        length = graph.shape(ids, 1, 2)
        table = model.embeddings.token_embedding
        tokens = layers.embedding(table, ids)
        graph.sites.append(Site(TOKEN_TABLE, "table", ids, tokens, list(table.weight.shape)))
        positions = layers.parameter(model.embeddings.position_embedding, "weight")
        x = layers.op("Add", tokens, layers.op("Slice", positions, [0], length))
        bias = layers.causal_bias(ids, config.num_attention_heads)
        hidden, states = [x], [sizes.batch, sizes.sequence, config.hidden_size]
        stops_early = bool(self.foreign_prefixes)
        for layer in model.encoder.layers[: -1 if stops_early else None]:
            hidden.append(encoder_layer(layers, layer, hidden[-1], config.hidden_act, bias))
        if stops_early:
            graph.output("penultimate_hidden_state", hidden[-1], states)
            return
        stacks = {}
        if self._has_stacks:
            last = [layers.op("Unsqueeze", state, [1]) for state in hidden[-MAX_CLIP_SKIP:]]
            stack = layers.op("Concat", *last, axis=1)
            normed = layers.layer_norm(model.final_layer_norm, stack)
            stacks = {"hidden_states": stack, "normed_hidden_states": normed}
            x = layers.op("Gather", normed, len(last) - 1, axis=1)
        else:
            x = layers.layer_norm(model.final_layer_norm, hidden[-1])
        pooled = self._at_end_token(layers, x, ids)

        graph.output("last_hidden_state", x, states)
        graph.output("pooler_output", pooled, [sizes.batch, config.hidden_size])
        graph.output("penultimate_hidden_state", hidden[-2], states)
        for name, value in stacks.items():
            graph.output(name, value, [sizes.batch, len(last), *states[1:]])
        if self.projected:
            embeds = layers.linear(self.skeleton.text_projection, pooled)
            graph.output(PROJECTED, embeds, [sizes.batch, config.projection_dim])
        if graph.outputs.keys() - self.outputs:
            graph.outputs = {name: graph.outputs[name] for name in self.outputs}
            graph.nodes = graph.nodes_for(graph.outputs)

    def _at_end_token(self, layers: Layers, x: str, ids: str) -> str:
        # The tokenizer's end token: published configs give a wrong id for it.
        end = layers.op("Cast", self.tokenizer.eos_token_id, to=INT32)
        is_end = layers.op("Cast", layers.op("Equal", ids, end, dtype=BOOL), to=INT32)
        first = layers.op("ArgMax", is_end, axis=1, dtype=INT64)
        return layers.op("GatherND", x, first, batch_dims=1)


def half_config(component: Component, key: str) -> dict[str, Any]:
    """Return the config of the text or the vision half, which a whole CLIP's has under `key`."""
    if key not in (config := component.config):
        return config
    return {**config[key], "projection_dim": config.get("projection_dim", 512)}


def encoder_layer(
    layers: Layers, layer: Module, x: str, activation: str, bias: str | None = None
) -> str:
    """Write one transformer layer, which is the same for text and for images."""
    attention = layer.self_attn
    with layers.inside(layer):
        h = layers.layer_norm(layer.layer_norm1, x)
        query, key, value = (
            layers.linear(projection, h)
            for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        with layers.inside(attention, precise=True):
            h = layers.attention(query, key, value, attention.num_heads, attention.head_dim, bias)
        x = layers.op("Add", x, layers.linear(attention.out_proj, h))
        h = layers.layer_norm(layer.layer_norm2, x)
        h = blocks.feed_forward(layers, layer.mlp.fc1, layer.mlp.fc2, h, activation)
        return layers.op("Add", x, h)


def image_tokens(layers: Layers, tower: Module, pixels: str, depth: int | None = None) -> str:
    """Return the tokens of normalised pixels after `depth` layers, or after all of them."""
    op, model, config = layers.op, _inner(tower), tower.config
    embeddings = model.embeddings
    patches = layers.conv(embeddings.patch_embedding, layers.enter(pixels))
    shape = op("Concat", layers.graph.shape(pixels, 0, 1), [1, 1], axis=0)
    first = op("Expand", layers.parameter(embeddings, "class_embedding"), shape)
    x = op("Concat", first, layers.to_tokens(patches, config.hidden_size), axis=1)
    x = op("Add", x, layers.parameter(embeddings.position_embedding, "weight"))
    x = layers.layer_norm(model.pre_layrnorm, x)
    for layer in model.encoder.layers[:depth]:
        x = encoder_layer(layers, layer, x, config.hidden_act)
    return x


def image_embedding(layers: Layers, tower: Module, projection: Module, states: str) -> str:
    """Return the image's embedding, from the last layer's tokens."""
    first = layers.op("Gather", states, 0, axis=1)
    return layers.linear(projection, layers.layer_norm(_inner(tower).post_layernorm, first))


def _inner(tower: Module) -> Module:
    return getattr(tower, "vision_model", tower)  # which depends on transformers' version


def _run(clip: ClipText, module: Module, inputs: TorchTensors) -> TorchTensors:
    model: Module = getattr(module, "text_model", module)
    result = model(inputs["input_ids"].long(), output_hidden_states=True)
    stack = torch.stack(result.hidden_states[-MAX_CLIP_SKIP:], dim=1)
    outputs = {
        "last_hidden_state": result.last_hidden_state,
        "pooler_output": result.pooler_output,
        "penultimate_hidden_state": result.hidden_states[-2],
        "hidden_states": stack,
        "normed_hidden_states": model.final_layer_norm(stack),
    }
    if clip.projected:
        outputs[PROJECTED] = module.text_projection(result.pooler_output)
    return {name: values for name, values in outputs.items() if name in clip.outputs}
