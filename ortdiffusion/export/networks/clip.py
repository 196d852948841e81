"""CLIP's text encoder."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from ortdiffusion.errors import ModelError, first_line
from ortdiffusion.export.graph import BOOL, FLOAT, INT32, INT64
from ortdiffusion.export.networks.layers import Layers, Module
from ortdiffusion.export.networks.network import Network, Sizes
from ortdiffusion.export.sources import Component
from ortdiffusion.runtime.arrays import Array

_MASKED = -1e9
_PROMPTS = ["A photo of a dog, on the beach!", "", "an oil painting of two cats " * 20]


class ClipText(Network):
    def __init__(self, component: Component, tokenizer_folder: Path, projected: bool) -> None:
        self.tokenizer_folder, self.projected = tokenizer_folder, projected
        name = "CLIPTextModelWithProjection" if projected else "CLIPTextModel"
        self._class = getattr(transformers, name)
        super().__init__(component)

    @cached_property
    def tokenizer(self) -> Any:
        # Without its files transformers would quietly make an empty tokenizer.
        folder = self.tokenizer_folder
        try:
            if not any((folder / name).is_file() for name in ("vocab.json", "tokenizer.json")):
                raise FileNotFoundError("it has no vocab.json or tokenizer.json")
            return transformers.CLIPTokenizer.from_pretrained(folder)
        except Exception as error:
            raise ModelError(
                f"Can't load the tokenizer in {folder}: {first_line(error)}. "
                "Download the model again."
            ) from error

    @property
    def length(self) -> int:
        return int(
            min(self.tokenizer.model_max_length, self.skeleton.config.max_position_embeddings)
        )

    def make_skeleton(self) -> Module:
        config = self.component.config
        if "text_config" in config:  # a whole CLIP, of which this is the text half
            config = {**config["text_config"], "projection_dim": config.get("projection_dim", 512)}
        return self._class(transformers.CLIPTextConfig(**config))

    def stored_names(self, name: str) -> list[str]:
        return [name, f"text_model.{name}", name.removeprefix("text_model.")]

    def interface(self) -> dict[str, int]:
        config = self.skeleton.config
        projection = {"projection": config.projection_dim} if self.projected else {}
        return {"width": config.hidden_size, **projection}

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, config = layers.graph, self.skeleton.config
        model: Module = getattr(self.skeleton, "text_model", self.skeleton)
        ids = graph.input("input_ids", [sizes.batch, sizes.sequence], INT32)
        length = graph.shape(ids, 1, 2)
        tokens = layers.parameter(model.embeddings.token_embedding, "weight")
        positions = layers.parameter(model.embeddings.position_embedding, "weight")
        x = layers.op(
            "Add", layers.op("Gather", tokens, ids), layers.op("Slice", positions, [0], length)
        )
        bias = self._causal_bias(layers, ids, length)
        penultimate = x
        for layer in model.encoder.layers:
            penultimate, x = x, self._layer(layers, layer, x, bias)
        x = layers.layer_norm(model.final_layer_norm, x)
        pooled = self._at_end_token(layers, x, ids)

        states = [sizes.batch, sizes.sequence, config.hidden_size]
        graph.output("last_hidden_state", x, states)
        graph.output("pooler_output", pooled, [sizes.batch, config.hidden_size])
        graph.output("penultimate_hidden_state", penultimate, states)
        if self.projected:
            embeds = layers.linear(self.skeleton.text_projection, pooled)
            graph.output("text_embeds", embeds, [sizes.batch, config.projection_dim])

    def _causal_bias(self, layers: Layers, ids: str, length: str) -> str:
        # A full bias and not the `unidirectional` attribute, which a provider may ignore.
        config = self.skeleton.config
        order = layers.op("Slice", np.arange(config.max_position_embeddings) * 1.0, [0], length)
        with layers.graph.scope("mask", precise=True):
            is_later = layers.op("Greater", order, layers.op("Unsqueeze", order, [1]), dtype=BOOL)
            bias = layers.op("Mul", layers.op("Cast", is_later, to=FLOAT), _MASKED)
            batch = layers.graph.shape(ids, 0, 1)
            shape = layers.op("Concat", batch, [config.num_attention_heads], length, length, axis=0)
            return layers.op("Expand", bias, shape)

    def _layer(self, layers: Layers, layer: Module, x: str, bias: str) -> str:
        attention = layer.self_attn
        with layers.inside(layer):
            h = layers.layer_norm(layer.layer_norm1, x)
            query, key, value = (
                layers.linear(projection, h)
                for projection in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            with layers.inside(attention, precise=True):
                h = layers.attention(
                    query, key, value, attention.num_heads, attention.head_dim, bias
                )
            x = layers.op("Add", x, layers.linear(attention.out_proj, h))
            h = layers.linear(layer.mlp.fc1, layers.layer_norm(layer.layer_norm2, x))
            h = layers.activation(self.skeleton.config.hidden_act, h)
            return layers.op("Add", x, layers.linear(layer.mlp.fc2, h))

    def _at_end_token(self, layers: Layers, x: str, ids: str) -> str:
        # The tokenizer's end token: published configs give a wrong id for it.
        end = layers.op("Cast", self.tokenizer.eos_token_id, to=INT32)
        is_end = layers.op("Cast", layers.op("Equal", ids, end, dtype=BOOL), to=INT32)
        first = layers.op("ArgMax", is_end, axis=1, dtype=INT64)
        return layers.op("GatherND", x, first, batch_dims=1)

    def made_up_input(self, name: str, shape: list[int], rng: np.random.Generator) -> Array:
        prompts = [_PROMPTS[row % len(_PROMPTS)] for row in range(shape[0])]
        encoded = self.tokenizer(
            prompts, padding="max_length", max_length=shape[1], truncation=True
        )
        return np.array(encoded.input_ids, np.int32)

    def load_stock(self) -> Module:
        return self._class.from_pretrained(
            self.component.folder,
            config=self.skeleton.config,
            dtype=torch.float32,
            **self.component.loader_options(),
        )

    def run_stock(self, module: Module, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        model: Module = getattr(module, "text_model", module)
        result = model(inputs["input_ids"].long(), output_hidden_states=True)
        outputs = {
            "last_hidden_state": result.last_hidden_state,
            "pooler_output": result.pooler_output,
            "penultimate_hidden_state": result.hidden_states[-2],
        }
        if self.projected:
            outputs["text_embeds"] = module.text_projection(result.pooler_output)
        return outputs
