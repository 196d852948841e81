"""A copy of a diffusers folder whose transformer keeps a fifth of its blocks, at their full width.

python -m benchmarks.shallow SOURCE FOLDER

Other engines need more memory than 24 GiB for the whole in fp32. Its other files are linked.
"""

import json
import math
import os
import re
import shutil
import sys
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

_SHARE = 0.2
# The config's key for each stack of blocks.
_STACKS = {
    "transformer_blocks": "num_layers",
    "single_transformer_blocks": "num_single_layers",
    "layers": "n_layers",
}


def main(source: Path, folder: Path) -> None:
    ignore = shutil.ignore_patterns("transformer")
    shutil.copytree(source, folder, copy_function=os.link, ignore=ignore)
    config = json.loads((source / "transformer/config.json").read_bytes())
    config |= {key: math.ceil(_SHARE * config[key]) for key in config.keys() & _STACKS.values()}

    def is_kept(name: str) -> bool:
        block = re.match(r"(\w+)\.(\d+)\.", name)
        return not block or block[1] not in _STACKS or int(block[2]) < config[_STACKS[block[1]]]

    tensors: dict[str, Tensor] = {}
    for path in (source / "transformer").glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors |= {name: file.get_tensor(name) for name in filter(is_kept, file.keys())}
    (folder / "transformer").mkdir()
    (folder / "transformer/config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "transformer/diffusion_pytorch_model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
