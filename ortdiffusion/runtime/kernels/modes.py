"""The instruction sets and number formats that a kernel is compiled for."""

from dataclasses import dataclass, replace
from enum import StrEnum

LANES = 16  # of a vector, whatever the CPU's registers hold
VECTOR_BYTES = 4 * LANES
PANEL = 4 * LANES  # channels, which are worked on together
PANEL_BYTES = 4 * PANEL
ATTENTION_BLOCK = 64  # keys, whose scores stay in the first cache
# As `onnx.TensorProto` numbers them.
FLOAT, UINT8, INT8, INT16, INT64, BFLOAT16 = 1, 2, 3, 5, 7, 16
# How many numbers of a sum lie together in one lane.
DEPTHS = {INT8: 4, INT16: 2, BFLOAT16: 2, FLOAT: 1}
# On a map of fewer pixels, transforming the weights costs more than it saves.
WINOGRAD_PIXELS = 64
# Transformed int8 weights reach 9 * 128, so this many steps of these levels can be summed in int32.
INT16_STEPS, INT16_LEVELS = 224, 4096
ROTATED = 128  # channels, which a Hadamard matrix mixes
MIDDLE = 128  # the unsigned level of zero
# Without VNNI, a matrix's products are summed in int16 for a *run* of steps. Half a lane then takes
# 16 products, and its sum fits because neither factor's 16 levels are longer than these.
RUN_STEPS, LONGEST_WEIGHTS, LONGEST_ACTIVATIONS = 8, 160, 204
ROUNDING_LENGTH = 2  # the most that rounding adds to that length


class Library(StrEnum):
    """The operators for one kind of network. Each is compiled when it is first needed."""

    CONVOLUTIONS = "convolutions"
    TRANSFORMERS = "transformers"

    @property
    def attention_formats(self) -> tuple[int, int]:
        return (INT8, BFLOAT16) if self == Library.CONVOLUTIONS else (INT16, FLOAT)


@dataclass(frozen=True)
class InstructionSet:
    """A row of the table of instruction sets. `cpu` and `features` are LLVM's names."""

    name: str
    cpu: str
    features: tuple[str, ...]
    register_lanes: int  # or 0, if LLVM is left to choose the instructions
    has_int8_dot: bool = False  # which sums four products at once, as VNNI does
    has_bf16: bool = False
    is_arm: bool = False

    @property
    def sums_pairs(self) -> bool:
        """Whether its only int8 product sums two neighbours, in 16 bits."""
        return bool(self.register_lanes) and not self.has_int8_dot


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni")
_BF16 = (*_VNNI, "avx512vbmi", "avx512bf16")
PLAIN = InstructionSet("plain", "", (), 0)
_ROWS = (  # from the fastest
    InstructionSet("avx512-bf16", "x86-64-v4", _BF16, 16, has_int8_dot=True, has_bf16=True),
    InstructionSet("avx512-vnni", "x86-64-v4", _VNNI, 16, has_int8_dot=True),
    InstructionSet("avx-vnni", "x86-64-v3", (*_AVX2, "avxvnni"), 8, has_int8_dot=True),
    InstructionSet("avx512", "x86-64-v4", _AVX512, 16),
    InstructionSet("avx2", "x86-64-v3", _AVX2, 8),
    InstructionSet("neon-dot", "generic", ("dotprod",), 4, has_int8_dot=True, is_arm=True),
    PLAIN,
)
INSTRUCTION_SETS = {row.name: row for row in _ROWS}


@dataclass(frozen=True)
class Mode:
    """What one compiled copy of a kernel is for. Inside it, each property is a constant."""

    instructions: InstructionSet
    format: int = FLOAT
    most_strips: int = 4  # fewer for the last outputs of a layer, which don't fill a tile
    is_attention: bool = False
    is_matrix: bool = False  # for a transformer's weights, which aren't stored packed

    @property
    def int8(self) -> "Mode":
        return replace(self, format=INT8)

    @property
    def of_terms(self) -> "Mode":
        """The mode for Winograd's products, for which int8 has too few bits."""
        return replace(self, format=INT16) if self.is_int8 else self.before_terms

    @property
    def before_terms(self) -> "Mode":
        """The mode that rounds the pixels for Winograd's method."""
        return self.fp32 if self.widens_bf16 else self

    @property
    def square_side(self) -> int:
        """The side of Winograd's squares of outputs."""
        return 4 if self.multiplies_floats else 2

    @property
    def block_squares(self) -> int:
        """The most squares in a task. Each task transforms the weights again."""
        return 48 if self.multiplies_floats else 132

    @property
    def bf16(self) -> "Mode":
        return replace(self, format=BFLOAT16)

    @property
    def fp32(self) -> "Mode":
        return replace(self, format=FLOAT, is_matrix=False)

    @property
    def for_layers(self) -> "Mode":
        return replace(self, is_attention=False)

    @property
    def sums_runs(self) -> bool:
        """Whether products are summed in int16, which saves a third of the instructions."""
        return self.is_matrix and self.is_int8 and self.instructions.sums_pairs

    @property
    def narrow(self) -> "Mode":
        return replace(self, most_strips=1) if self.strips > 1 else self

    @property
    def half(self) -> "Mode":
        """The mode for 32 outputs. Only bf16 has many such layers, which are ESRGAN's."""
        is_needed = self.strips > 1 and self.format == BFLOAT16
        return replace(self, most_strips=2) if is_needed else self.narrow

    @property
    def is_int8(self) -> bool:
        return self.format == INT8

    @property
    def is_integer(self) -> bool:
        return self.format in (INT8, INT16)

    @property
    def has_int8_dot(self) -> bool:
        return self.instructions.has_int8_dot

    @property
    def lowest_level(self) -> int:
        """Of an int8 activation. x86 multiplies unsigned by signed, and ARM signed by signed."""
        return -MIDDLE if self.instructions.is_arm else 0

    @property
    def middle(self) -> int:
        """The level of zero, for activations that lie evenly about it."""
        return self.lowest_level + MIDDLE

    @property
    def depth(self) -> int:
        return DEPTHS[self.format]

    @property
    def widens_bf16(self) -> bool:
        """Whether bf16 is multiplied as fp32. Activations are then rounded, but stay that wide."""
        return self.format == BFLOAT16 and not self.instructions.has_bf16

    @property
    def multiplies_floats(self) -> bool:
        return self.format == FLOAT or self.widens_bf16

    @property
    def step_bytes(self) -> int:
        """The bytes of `depth` activations."""
        return 8 if self.widens_bf16 else 4

    @property
    def activation_bytes(self) -> int:
        return self.step_bytes // self.depth

    @property
    def loaded_channels(self) -> int:
        """How many activations `load_activations` takes."""
        return LANES if self.is_int8 else VECTOR_BYTES // self.activation_bytes

    @property
    def rows(self) -> int:
        """The height of a tile of sums, which with its operands fills the registers."""
        lanes = self.instructions.register_lanes
        if self.is_attention or not lanes:
            return 4
        needs_ones = self.is_int8 and self.instructions.sums_pairs and not self.sums_runs
        return 5 if needs_ones and lanes == 8 else 6

    @property
    def strips(self) -> int:
        """The width of that tile, in vectors."""
        return self.most_strips if self.instructions.register_lanes == LANES else 1

    @property
    def chunk_vectors(self) -> int:
        """How many vectors of weights are summed at a time. They stay in the first cache."""
        return INT16_STEPS if self.format == INT16 else 320

    @property
    def signed_levels(self) -> int:
        """The largest int8 that may be multiplied. Without VNNI, pairs are summed in 16 bits."""
        return 63 if self.instructions.sums_pairs else 127


def attention_mode(instructions: InstructionSet, format: int) -> Mode:
    """Return the mode for a format. Attention has no weights, so it may take a faster one."""
    faster = {INT16: BFLOAT16} if instructions.has_bf16 else {BFLOAT16: FLOAT}
    if instructions.is_arm:  # which has no product of int16 pairs
        faster[INT16] = FLOAT
    return Mode(instructions, faster.get(format, format), is_attention=True)
