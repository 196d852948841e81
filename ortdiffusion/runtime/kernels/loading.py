"""Loading the compiled operators, from the cache if they are there, and giving them to sessions."""

import ctypes
import functools
import hashlib
import logging
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import llvmlite
import onnxruntime
from llvmlite import binding as llvm

from ortdiffusion.errors import WriteError
from ortdiffusion.files import CACHE_VARIABLE, cache_root, written_whole
from ortdiffusion.runtime.kernels import HOOK, numpy_features
from ortdiffusion.runtime.kernels.modes import (
    FLOAT,
    INSTRUCTION_SETS,
    UINT8,
    InstructionSet,
    Library,
)
from ortdiffusion.runtime.kernels.signatures import (
    ANSWERS,
    API,
    API_SYMBOL,
    API_VERSION,
    DOMAIN,
    OPERATOR_FIELDS,
    OPERATORS,
)

log = logging.getLogger(__name__)

_WORD = ctypes.c_size_t
_ANY_TYPE, _REQUIRED, _OPTIONAL = 0, 0, 1
_WAIT_SECONDS = 180
_lock = threading.RLock()  # the hook has one target
_kept: list[object] = []  # what ONNX Runtime has pointers into


def runnable() -> list[InstructionSet]:
    """Return the instruction sets that this machine has, from the fastest."""
    features: dict[str, bool] = {}
    with suppress(RuntimeError):  # LLVM can't tell on some systems
        features = llvm.get_host_cpu_features()
    features["dotprod"] = "ASIMDDP" in numpy_features()  # which LLVM doesn't detect
    return [row for row in INSTRUCTION_SETS.values() if all(map(features.get, row.features))]


def register(options: Any, instructions: InstructionSet, library: Library) -> None:
    """Give a session's options the operators."""
    domain = load(instructions, library)
    _through_hook(options, lambda native, base: _call("AddCustomOpDomain", native, domain))


def load(instructions: InstructionSet, library: Library) -> int:
    """Return the address of the operators' domain. The first call on a machine compiles them."""
    with _lock:
        return _domain(instructions, library)


@functools.cache
def _domain(instructions: InstructionSet, library: Library) -> int:
    for name, address in _api().items():
        llvm.add_symbol(API_SYMBOL.format(name), address)
    llvm.check_jit_execution()  # which a system's policy may forbid
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    code = _object_file(instructions, library)
    empty = llvm.parse_assembly("", llvm.create_context())
    engine = llvm.create_mcjit_compiler(empty, _machine(instructions))
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    # Never freed, since a session may outlast this module as Python ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((engine, _kept)))
    domain = _WORD()
    _call("CreateCustomOpDomain", _text(DOMAIN), ctypes.addressof(domain))
    for name in OPERATORS:
        _call("CustomOpDomain_Add", domain.value, _operator(name, engine))
    return domain.value


def _machine(instructions: InstructionSet) -> llvm.TargetMachine:
    features = ",".join(f"+{name}" for name in instructions.features)
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(instructions.cpu, features, opt=3, jit=True)


def _object_file(instructions: InstructionSet, library: Library) -> bytes:
    """Return the compiled code. Numba's own cache would miss a change in a kernel's other files."""
    key = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()}".encode())
    # A frozen app has its sources in its executable.
    for source in sorted(Path(__file__).parent.glob("*.py")) or [Path(sys.executable)]:
        key.update(source.read_bytes())
    name = f"kernels/{instructions.name}-{library}-{key.hexdigest()[:32]}"
    return _cached(name) or _compiled_once(instructions, library, name)


def _cached(name: str) -> bytes | None:
    with suppress(OSError, RuntimeError):  # the latter if there is no home folder
        content, size = (cache_root() / name).read_bytes(), hashlib.sha256().digest_size
        if hashlib.sha256(content[size:]).digest() == content[:size]:
            return content[size:]
    return None


def _compiled_once(instructions: InstructionSet, library: Library, name: str) -> bytes:
    """Compile the code, or wait for another process that is doing so, such as a batch's worker."""
    import filelock

    with ExitStack() as held:
        with suppress(OSError, RuntimeError):  # a timeout too
            held.enter_context(filelock.FileLock(cache_root() / f"{name}.lock", _WAIT_SECONDS))
        return _cached(name) or _compiled(instructions, library, name)


def _compiled(instructions: InstructionSet, library: Library, name: str) -> bytes:
    log.info("Compiling the kernels of %s for this CPU, which is done once.", library)
    from ortdiffusion.runtime.kernels.compiling import compile_operators

    code = compile_operators(instructions, library, _machine(instructions))
    try:
        (path := cache_root() / name).parent.mkdir(parents=True, exist_ok=True)
        with written_whole(path) as file:
            file.write(hashlib.sha256(code).digest() + code)
    except (OSError, RuntimeError, WriteError) as error:
        log.warning("Compiled kernels can't be kept (%s). Set %s.", error, CACHE_VARIABLE)
    return code


def _operator(name: str, engine: Any) -> int:
    """Return the address of an `OrtCustomOp`, followed by the answers that its functions give."""
    inputs, outputs = OPERATORS[name]
    answers = {
        "GetName": _text(name),
        "GetExecutionProviderType": _text("CPUExecutionProvider"),
        "GetInputTypeCount": inputs,
        "GetOutputTypeCount": outputs,
        "GetInputType": _words([_ANY_TYPE] * inputs),  # the operator checks them
        "GetOutputType": _words([FLOAT, UINT8, FLOAT]),
        "GetInputCharacteristic": _words([_REQUIRED, *[_OPTIONAL] * (inputs - 1)]),
        "GetOutputCharacteristic": _words([_REQUIRED] * outputs),
        "GetInputMemoryType": _words([0] * inputs),
    }
    fields = {field: engine.get_function_address(field) for field in (*ANSWERS, "CreateKernelV2")}
    fields |= {"version": API_VERSION, "KernelComputeV2": engine.get_function_address(name)}
    fields["KernelDestroy"] = _api()["ReleaseKernelInfo"]  # a node's only state is its attributes
    return _words([fields.get(f, 0) for f in OPERATOR_FIELDS] + [answers[f] for f in ANSWERS])


@functools.cache
def _api() -> dict[str, int]:
    """Return the addresses of the C API's functions, which ONNX Runtime shows only to a library."""
    bases: list[int] = []
    _through_hook(onnxruntime.SessionOptions(), lambda native, base: bases.append(base))
    get_api = ctypes.CFUNCTYPE(_WORD, ctypes.c_uint32)(_WORD.from_address(bases[0]).value)
    table = ctypes.cast(get_api(API_VERSION), ctypes.POINTER(_WORD))
    return {name: table[place] for name, place in API.items()}


def _through_hook(options: Any, function: Any) -> None:
    """Call a function with the addresses of a session's options and of the API's base."""
    target = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD)(lambda *words: function(*words) or 0)
    with _lock:
        _WORD.in_dll(_hook(), "target").value = ctypes.cast(target, ctypes.c_void_p).value or 0
        options.register_custom_ops_library(str(HOOK))


@functools.cache
def _hook() -> ctypes.CDLL:
    return ctypes.CDLL(str(HOOK))


def _call(name: str, *words: int) -> int:
    return int(ctypes.CFUNCTYPE(_WORD, *[_WORD] * len(words))(_api()[name])(*words))


def _words(values: Sequence[int]) -> int:
    _kept.append(array := (_WORD * len(values))(*values))
    return ctypes.addressof(array)


def _text(text: str) -> int:
    _kept.append(buffer := ctypes.create_string_buffer(text.encode()))
    return ctypes.addressof(buffer)
