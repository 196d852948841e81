"""Compiling the operators for one instruction set, to an object file that needs no Numba."""

from collections.abc import Callable

import numba
from llvmlite import binding as llvm

from ortdiffusion.runtime.kernels import language
from ortdiffusion.runtime.kernels.attention import attention
from ortdiffusion.runtime.kernels.calls import api
from ortdiffusion.runtime.kernels.convolution import convolution
from ortdiffusion.runtime.kernels.language import Address, callback, read_int
from ortdiffusion.runtime.kernels.matmuls import matmul
from ortdiffusion.runtime.kernels.modes import InstructionSet, Library, Mode, attention_mode
from ortdiffusion.runtime.kernels.rotary import rotary_norm
from ortdiffusion.runtime.kernels.signatures import ANSWERS, API_SYMBOL, FIRST_ANSWER
from ortdiffusion.runtime.kernels.vectors import SDOT, SDOT_STAND_IN


def compile_operators(
    instructions: InstructionSet, library: Library, machine: llvm.TargetMachine
) -> bytes:
    """Return an object file with each operator's function, and those that describe them."""
    config = numba.config
    if config.DISABLE_JIT or config.CPU_NAME or config.CPU_FEATURES is not None:
        raise ValueError("NUMBA_DISABLE_JIT, NUMBA_CPU_NAME or NUMBA_CPU_FEATURES is set")
    llvm.add_symbol(SDOT_STAND_IN, 1)  # Numba links its own copy of the code, which never runs
    is_matrix, formats = library == Library.TRANSFORMERS, library.attention_formats
    mode, layer = Mode(instructions, is_matrix=is_matrix), matmul if is_matrix else convolution
    first, second = (attention_mode(instructions, format) for format in formats)
    symbols = {
        "Layer": callback(lambda info, context: layer(mode, info, context)),
        "Attention": callback(
            lambda info, context: attention(formats, first, second, info, context)
        ),
        "RotaryNorm": callback(lambda info, context: rotary_norm(mode.fp32, info, context)),
        "CreateKernelV2": callback(lambda op, _, info, to: api("CopyKernelInfo", info, to)),
        **{name: callback(_answer(n, each)) for n, (name, each) in enumerate(ANSWERS.items())},
    }
    module = _linked(symbols)
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    # Numba's helpers, such as for raising an exception, are there only while it is imported.
    declared = (value.name for value in module.functions if value.is_declaration)
    if missing := [
        n for n in declared if not n.startswith(("llvm.", "madvise", API_SYMBOL.format("")))
    ]:
        raise ValueError(f"they would need {missing[0]}")
    return bytes(machine.emit_object(module))


def _answer(number: int, is_indexed: bool) -> Callable[..., int]:
    """Return a function that reads one of the answers that follow an operator's structure."""
    offset = 8 * (FIRST_ANSWER + number)

    def for_index(operator: Address, index: int) -> int:
        answer: int = read_int(read_int(operator + offset) + 8 * index)
        return answer

    return for_index if is_indexed else lambda operator: read_int(operator + offset)


def _linked(symbols: dict[str, str]) -> llvm.ModuleRef:
    """Return all callbacks in one module, which shows only these, each under its key."""
    context = llvm.create_context()
    texts = (
        callback.inspect_llvm().replace(SDOT_STAND_IN, SDOT) for callback in language.callbacks
    )
    module, *others = (llvm.parse_assembly(text, context) for text in texts)
    for other in others:
        module.link_in(other)
    names = {symbol: name for name, symbol in symbols.items()}
    for value in (*module.functions, *module.global_variables):
        if value.name in names:
            value.name = names[value.name]
        elif not value.is_declaration:
            value.linkage = "internal"
    return module
