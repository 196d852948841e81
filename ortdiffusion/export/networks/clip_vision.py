"""The layers of CLIP's image encoder, which the safety checker and IP-Adapters both have."""

from ortdiffusion.export.layers.matmul import Module
from ortdiffusion.export.layers.plain import Layers
from ortdiffusion.export.networks.text.clip import encoder_layer


def hidden_states(layers: Layers, tower: Module, pixels: str, depth: int | None = None) -> str:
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


def embedding(layers: Layers, tower: Module, projection: Module, states: str) -> str:
    """Return the image's embedding, from the last layer's tokens."""
    first = layers.op("Gather", states, 0, axis=1)
    return layers.linear(projection, layers.layer_norm(_inner(tower).post_layernorm, first))


def _inner(tower: Module) -> Module:
    return getattr(tower, "vision_model", tower)  # which depends on transformers' version
