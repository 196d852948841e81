"""FLUX.1's text encoders: CLIP's pooled output, and T5's last state."""

import math
from dataclasses import replace

import gguf
import numpy as np
import torch
import transformers

from ortdiffusion.errors import InputError
from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.clip import ClipText
from ortdiffusion.export.networks.reference import TorchReference, TorchTensors
from ortdiffusion.export.networks.text_encoder import (
    TextEncoder,
    by_token,
    example_prompts,
    transformers_config,
)
from ortdiffusion.export.precision.methods import LARGE_ENCODER, in_blocks
from ortdiffusion.export.sources.names import AliasesOf, llama_cpp
from ortdiffusion.export.sources.source import Component
from ortdiffusion.manifest import Tokenization
from ortdiffusion.messages import option
from ortdiffusion.onnxgraph.builder import FLOAT, INT32

_LEAST_LENGTH = 3  # that a manifest may state
# The errors of hundreds of equal padding tokens add up. int8 activations or int4 weights would
# leave little of a short prompt.
_METHODS = {name: each for name, each in LARGE_ENCODER.items() if name != "int4"}
_PORTABLE = _METHODS["int8"].by_target["portable"]
_METHODS["int8"] = in_blocks(8, 64, rounds_activations=False, portable=_PORTABLE)


class PooledClip(ClipText):
    """CLIP with one output, and its own number of tokens. A static export's length is T5's."""

    own_options = TextEncoder.own_options
    usual_tokens = 0

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self.outputs = ("pooler_output",)

    def check_sequence_length(self, length: int) -> None:
        pass

    def tokenization(self, folder: str, static_length: int | None) -> Tokenization:
        return super().tokenization(folder, None)

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        super().emit(layers, replace(sizes, sequence=self.length))


class T5Text(TextEncoder):
    """T5's encoder, version 1.1 (Raffel et al. 2020), with no mask over the padding."""

    class_names = ("T5EncoderModel", "T5ForConditionalGeneration")
    tokenizer_class = "T5Tokenizer"
    methods = _METHODS
    is_large = True
    length = 512
    unused_tensors = (r"^(decoder|lm_head)\.", "^logit_scale$")

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        self.reference = TorchReference(_run, example_prompts(self), comparable=by_token)

    def make_skeleton(self) -> Module:
        config = transformers_config(self, transformers.T5Config)
        if not config.is_gated_act:
            raise self.unsupported(f"feed_forward_proj={config.feed_forward_proj!r}")
        model = transformers.T5EncoderModel(config)
        model.set_input_embeddings(model.shared)  # one module, so that it has one name
        return model

    def stored_names(self, name: str) -> list[str]:
        return [name, "encoder.embed_tokens.weight"] if name == "shared.weight" else [name]

    def other_names(self) -> AliasesOf:
        return llama_cpp(gguf.MODEL_ARCH.T5ENCODER, self.config.num_layers)

    def interface(self) -> dict[str, int]:
        return {"prompt_embeds": self.config.d_model}

    def check_sequence_length(self, length: int) -> None:
        if length < _LEAST_LENGTH:
            raise InputError(
                f"T5 reads at least {_LEAST_LENGTH} tokens, not {length}. "
                f"Raise {option('sequence_length')}.",
                field="sequence_length",
            )

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, encoder = layers.graph, self.skeleton.encoder
        ids = graph.input("input_ids", [sizes.batch, sizes.sequence], INT32)
        x = layers.embedding(self.skeleton.shared, ids)
        bias = _position_bias(layers, encoder.block[0].layer[0].SelfAttention, ids)
        for block in encoder.block:
            attention, feed = block.layer
            with layers.inside(block):
                h = layers.rms_norm(attention.layer_norm, x)
                x = layers.op("Add", x, _attend(layers, attention.SelfAttention, h, bias))
                h = layers.rms_norm(feed.layer_norm, x)
                dense, activation = feed.DenseReluDense, self.config.dense_act_fn
                h = layers.gated_feed_forward(dense.wi_0, dense.wi_1, dense.wo, h, activation)
                x = layers.op("Add", x, h)
        x = layers.rms_norm(encoder.final_layer_norm, x)
        graph.output("prompt_embeds", x, [sizes.batch, sizes.sequence, self.config.d_model])


def _position_bias(layers: Layers, module: Module, ids: str) -> str:
    """Return what every layer adds to its scores: for each head, a value for each distance."""
    op, graph, far = layers.op, layers.graph, module.relative_attention_max_distance
    buckets = module._relative_position_bucket(
        torch.arange(-far, far + 1), True, module.relative_attention_num_buckets, far
    )
    with graph.scope("position_bias", precise=True):
        table = op("Transpose", layers.parameter(module.relative_attention_bias, "weight"))
        by_distance = op("Gather", table, buckets.numpy().astype(np.int32), axis=1)
        order = op("Cast", layers.count_to(graph.shape(ids, 1, 2)), to=FLOAT)
        distances = op("Sub", order, op("Unsqueeze", order, [1]))
        # All keys beyond `far` share one bucket on each side.
        places = op("Clip", op("Add", distances, float(far)), 0.0, 2.0 * far)
        bias = op("Gather", by_distance, op("Cast", places, to=INT32), axis=1)
        return op("Expand", bias, op("Concat", graph.shape(ids, 0, 1), [1, 1, 1], axis=0))


def _attend(layers: Layers, module: Module, x: str, bias: str) -> str:
    heads, width = module.n_heads, module.key_value_proj_dim
    query, key, value = (layers.linear(each, x) for each in (module.q, module.k, module.v))
    with layers.inside(module, precise=True):  # no norm bounds its scores
        query = layers.op("Mul", query, math.sqrt(width))  # nor does T5 scale them down
        mixed = layers.attention(query, key, value, heads, width, bias)
    return layers.linear(module.o, mixed)


def _run(module: Module, inputs: TorchTensors) -> TorchTensors:
    return {"prompt_embeds": module(inputs["input_ids"].long()).last_hidden_state}
