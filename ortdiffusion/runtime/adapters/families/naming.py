"""What a family declares about the names of its denoiser's layers."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

_BLOCK_NUMBER = re.compile(r"(?<=blocks\.)\d+")


class Spelling(NamedTuple):
    """Another program's layer."""

    name: str
    layers: list[str]  # diffusers' layers, whose outputs it has one after another
    is_swapped: bool = False  # whether the two halves of its outputs have changed places


Spell: TypeAlias = Callable[[Collection[str]], Iterable[Spelling]]  # given all of diffusers' layers


@dataclass(frozen=True)
class Naming:
    title: str
    # A pattern for the start of layers that only this family has, with `_` in place of `.`.
    mark: str
    spellings: Spell = lambda layers: ()
    # Patterns for layers that another family has too, with their outputs for each input here.
    proportions: Mapping[str, int] = field(default_factory=dict)
    # Patterns for the keys of adapters that can't be applied, by what such a file is.
    unsupported: Mapping[str, str] = field(default_factory=dict)
    # The titles of its models that have the same layers, by the width of their prompt embeddings.
    by_prompt_width: Mapping[int, str] = field(default_factory=dict)

    def recognises(self, shapes: Mapping[str, Sequence[int]]) -> bool:
        """Tell whether one of these layers, wrapped or not, is surely this family's.

        A shape may be empty.
        """
        return any(re.search(rf"(?:^|_)(?:{self.mark})", name) for name in shapes) or any(
            re.search(rf"(?:^|_){pattern}$", name) and shape and shape[0] == outputs * shape[1]
            for pattern, outputs in self.proportions.items()
            for name, shape in shapes.items()
        )


def in_blocks(stack: str, own_stack: str, table: Mapping[str, str]) -> dict[str, str]:
    """Return a table for `from_table`, given one for the inside of each block of a stack."""
    return {
        f"{stack}.#.{name}": " ".join(f"{own_stack}.#.{layer}" for layer in layers.split())
        for name, layers in table.items()
    }


def from_table(table: Mapping[str, str], swapped: Collection[str] = ()) -> Spell:
    """`table` gives diffusers' layers for each name, with spaces between. `#` numbers a block."""

    def spellings(layers: Collection[str]) -> Iterator[Spelling]:
        numbers = sorted({match[0] for layer in layers if (match := _BLOCK_NUMBER.search(layer))})
        for name, own in table.items():
            for number in numbers if "#" in name else [""]:
                parts = own.replace("#", number).split()
                if all(part in layers for part in parts):
                    yield Spelling(name.replace("#", number), parts, name in swapped)

    return spellings
