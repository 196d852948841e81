"""FLUX.1's T5 in int8, with three of its 24 layers, on a short and a long prompt."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.waits.timing import Places, Rows, start_peer, warm_seconds
from benchmarks.waits.vaes import open_export

_PART, _LAYERS = "text_encoder_2", 3
_IDS = {f"T5: {n} tokens": np.arange(n, dtype=np.int32)[None] for n in (32, 512)}


def prepare(places: Places) -> None:
    import torch

    from tests.support.checkpoints import write_shards
    from tests.support.paths import write_json

    def write(folder: Path) -> None:
        config = places.config("flux-schnell", _PART) | {"num_layers": _LAYERS}
        write_json(folder / "config.json", config)
        write_shards(folder, config, 0, torch.bfloat16, 2e9)
        shutil.copytree(places.configs / "flux-schnell/tokenizer_2", folder, dirs_exist_ok=True)

    places.export("t5-int8", places.made("t5", write), precision="int8", only=_PART)


def ours(places: Places) -> Rows:
    model = open_export(places.work / "t5-int8")
    for row, ids in _IDS.items():
        yield row, warm_seconds(partial(model.run, _PART, {"input_ids": ids}))


def peer(places: Places) -> Rows:
    import torch
    from transformers import T5EncoderModel

    module = T5EncoderModel.from_pretrained(places.work / "t5", dtype=start_peer())
    for row, ids in _IDS.items():
        yield row, warm_seconds(partial(module, torch.from_numpy(ids)))
