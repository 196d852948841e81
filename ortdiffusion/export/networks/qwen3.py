"""Qwen3 as a text encoder: the hidden states of some of its layers, without the final norm."""

import dataclasses
from functools import cached_property, partial
from typing import Any, ClassVar

import gguf
import torch
import transformers

from ortdiffusion.export.layers import Layers, Module, Rotate
from ortdiffusion.export.layers.rotary import Rotation, signed
from ortdiffusion.export.networks import Sizes
from ortdiffusion.export.networks.network import Network
from ortdiffusion.export.networks.reference import TorchTensors
from ortdiffusion.export.networks.text_encoder import LanguageModel, llama_cpp_aliases
from ortdiffusion.export.sources.matching import Alias
from ortdiffusion.export.sources.source import Component
from ortdiffusion.manifest import Tokenization
from ortdiffusion.onnxgraph.builder import FLOAT, INT32

_MARKER = "\0prompt\0"
_AWKWARD_PROMPTS = ("", " a dog\n", "<think>a</think> /no_think")


class Qwen3(LanguageModel):
    class_names = ("Qwen3ForCausalLM", "Qwen3Model")
    tokenizer_class = "Qwen2Tokenizer"
    # The number of layers before each hidden state that the graph gives; -1 is all but the last.
    taps: tuple[int, ...]
    thinks: ClassVar[bool]  # the chat template's `enable_thinking`
    unused_tensors = (r"^(lm_head|output)\.weight$", "^logit_scale$", r"\.inv_freq$")

    def __init__(self, component: Component) -> None:
        super().__init__(component)
        depth = len(self.skeleton.layers)
        self.taps = tuple(depth + tap if tap < 0 else tap for tap in self.taps)
        if not (rest := range(max(self.taps), depth)):
            raise self.unsupported(f"fewer than {max(self.taps) + 1} layers")
        self.foreign_prefixes = (*(f"layers.{number}." for number in rest), "norm.")
        self.unread_prefixes = self.foreign_prefixes
        self.reference = self.make_reference(partial(run_qwen3, self.taps))

    def make_skeleton(self) -> Module:
        config = self.transformers_config(transformers.Qwen3Config)
        check_plain_rotary(self, config)
        if set(config.layer_types) != {"full_attention"}:
            raise self.unsupported("a sliding window")
        return transformers.Qwen3Model(config)

    def stored_names(self, name: str) -> list[str]:
        return [name, f"model.{name}"]

    def other_names(self, name: str) -> list[Alias]:
        return llama_cpp_aliases(f"model.{name}", gguf.MODEL_ARCH.QWEN3, len(self.skeleton.layers))

    def interface(self) -> dict[str, int]:
        return {"prompt_embeds": len(self.taps) * self.config.hidden_size}

    def tokenization(self, folder: str, static_length: int | None) -> Tokenization:
        prefix, suffix = self._template
        plain = super().tokenization(folder, static_length)
        return dataclasses.replace(plain, prefix=prefix, suffix=suffix)

    @cached_property
    def _template(self) -> tuple[str, str]:
        tokenizer = self.tokenizer

        def applied(prompt: str) -> str:
            turns = [{"role": "user", "content": prompt}]
            text: str = tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=self.thinks
            )
            return text

        with self.reading_chat_template():
            prefix, _, suffix = applied(_MARKER).partition(_MARKER)
            if any(applied(prompt) != prefix + prompt + suffix for prompt in _AWKWARD_PROMPTS):
                raise ValueError("it does more than wrap the prompt")
        return prefix, suffix

    def emit(self, layers: Layers, sizes: Sizes) -> None:
        graph, config = layers.graph, self.config
        ids = graph.input("input_ids", [sizes.batch, sizes.sequence], INT32)
        hidden = [layers.embedding(self.skeleton.embed_tokens, ids)]
        bias = self._attention_bias(layers, ids)
        order = layers.op("Cast", layers.count_to(graph.shape(ids, 1, 2)), to=FLOAT)
        frequencies = type(self.skeleton.rotary_emb)(config).inv_freq.numpy()
        angles = layers.op("Mul", layers.op("Unsqueeze", order, [0, 2]), signed(frequencies, False))
        rotate = Rotation(layers, angles, config.head_dim, interleaved=False)
        for layer in self.skeleton.layers[: max(self.taps)]:
            hidden.append(decoder_layer(layers, layer, hidden[-1], rotate, bias))
        x, *others = (hidden[tap] for tap in self.taps)
        x = layers.op("Concat", x, *others, axis=2) if others else x
        width = self.interface()["prompt_embeds"]
        graph.output("prompt_embeds", x, [sizes.batch, sizes.sequence, width])

    def _attention_bias(self, layers: Layers, ids: str) -> str:
        return layers.causal_bias(ids, self.config.num_attention_heads)


def check_plain_rotary(network: Network, config: Any) -> None:
    if (kind := config.rope_parameters["rope_type"]) != "default":
        raise network.unsupported(f"the rotary embedding {kind!r}")


def decoder_layer(layers: Layers, layer: Module, x: str, rotate: Rotate, bias: str) -> str:
    mlp = layer.mlp
    with layers.inside(layer):
        h = layers.rms_norm(layer.input_layernorm, x)
        x = layers.op("Add", x, _attend(layers, layer.self_attn, h, rotate, bias))
        h = layers.rms_norm(layer.post_attention_layernorm, x)
        activation = mlp.config.hidden_act
        h = layers.gated_feed_forward(mlp.gate_proj, mlp.up_proj, mlp.down_proj, h, activation)
        return layers.op("Add", x, h)


def run_qwen3(taps: tuple[int, ...], module: Module, inputs: TorchTensors) -> TorchTensors:
    ids, mask = inputs["input_ids"].long(), inputs.get("attention_mask")
    result = module(ids, mask, output_hidden_states=True, use_cache=False)
    return {"prompt_embeds": torch.cat([result.hidden_states[tap] for tap in taps], dim=2)}


def _attend(layers: Layers, module: Module, x: str, rotate: Rotate, bias: str) -> str:
    heads, width = module.config.num_attention_heads, module.head_dim
    sharing = module.num_key_value_groups
    query, key, value = (layers.linear(p, x) for p in (module.q_proj, module.k_proj, module.v_proj))
    query = layers.rotary_norm(module.q_norm, query, rotate, heads, width)
    key = layers.rotary_norm(module.k_norm, key, rotate, heads // sharing, width)
    key, value = (layers.shared_heads(h, heads, sharing, width) for h in (key, value))
    with layers.inside(module, precise=True):  # prompts are short, so this costs little
        mixed = layers.attention(query, key, value, heads, width, bias)
    return layers.linear(module.o_proj, mixed)
