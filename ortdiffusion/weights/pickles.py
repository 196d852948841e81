"""The index of a file from `torch.save`, read without torch and without running what it names.

`pickle` itself isn't used: even with its classes restricted, a few bytes can make it allocate
gigabytes or overflow the stack. Here each instruction only builds plain containers.
"""

import io
import pickletools
import re
import struct
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from ortdiffusion.weights.formats import DTYPES, Storage, View, WeightFileError, require

FOREIGN = object()  # stands for each object that a trainer left in the file, none of which is built
MAX_KEY_LENGTH = 1000
_BYTES_PER_INSTRUCTION = 8  # the limit on an index's size follows from that on its instructions
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<26xHH")  # the lengths of the name and the extra field that follow it
_STORAGE_DTYPES = {f"{storage}Storage": dtype for dtype, (*_, storage) in DTYPES.items() if storage}
_STORAGE_DTYPES |= {"UntypedStorage": "uint8", "QInt32Storage": "int32"}
# The classes and functions that a file may name, by what a call of one gives. The first row counts.
_ROLES = {
    "tensor": r"torch\._utils\._rebuild_tensor(_v[23])?",
    "first argument": r"torch\._utils\._rebuild_(parameter(_with_state)?|\w+_from_cpu_tensor)"
    r"|torch\.nn\.parameter\.Parameter",
    "tensor with attributes": r"torch\._tensor\._rebuild_from_type_v2",
    "ordered dict": r"collections\.OrderedDict",
    # The first textual inversions have a ParameterDict.
    "dict": r"collections\.defaultdict|\w*lightning[\w.]+AttributeDict"
    r"|torch\.nn\.modules\.container\.ParameterDict",
    "foreign": r"(builtins|__builtin__)\.(bytearray|complex|dict|float|int|list|long|object|set|str"
    r"|unicode)|_codecs\.encode|argparse\.Namespace|collections\.Counter|typing\.Any"
    r"|(lightning(_fabric)?|numpy|omegaconf|pathlib|pytorch_lightning|torch\.nn\.modules)\..+"
    r"|torch(\.\w+)*\.(\w*Storage|\w*Tensor|Size|device|_get_layout|_rebuild_\w+|per_\w+)"
    r"|torch\.(bool|(b?float|bits|complex|q?u?int)\d\w*)",
}
_ROLE_PATTERNS = {role: re.compile(pattern) for role, pattern in _ROLES.items()}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_SET": FOREIGN}
_LITERALS = re.compile(r"INT[12]?|LONG[14]?|FLOAT|STRING|UNICODE8?|BYTES")


class _Global(NamedTuple):
    role: str
    name: str  # without its module


def index_pickle(path: Path, max_instructions: int) -> Any:
    """Return what the file holds, with a `View` for each tensor and text for each key.

    It is a zip archive, or in the format from before torch 1.6.
    """
    machine = _Machine(max_instructions)
    with _Limited(path, max_instructions * _BYTES_PER_INSTRUCTION) as file:
        index = _index_zip if file.peek().startswith(b"PK") else _index_legacy
        content = index(file, machine)
    sizes = ((s.start, s.deflated_size or s.size) for s in machine.storages.values())
    require(max(map(sum, sizes), default=0) <= path.stat().st_size, "it is cut short")
    return content


def unsafe(cause: str) -> WeightFileError:
    return WeightFileError(f"{cause}, and loading that could run code", "Use a .safetensors file.")


class _Limited(io.BufferedReader):
    """A file that refuses large reads, since `zipfile` would take a list of files of any size."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        super().__init__(io.FileIO(path))
        self.max_bytes = max_bytes

    def check_size(self, size: int) -> None:
        require(size <= self.max_bytes, f"its index has over {self.max_bytes:,} bytes")

    def read(self, size: int | None = -1) -> bytes:
        self.check_size(size or 0)
        return super().read(size)


def _index_zip(file: _Limited, machine: "_Machine") -> Any:
    archive = zipfile.ZipFile(file)
    index = next((info for info in archive.filelist if info.filename.endswith("/data.pkl")), None)
    if index is None:
        raise WeightFileError("it is a zip archive, but not torch's", "Unpack it.")
    for member in archive.filelist:
        is_usual = member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        require(is_usual, "it is packed unusually")
        member.CRC = member.CRC or None  # type: ignore[assignment] # torch may leave them out
    file.check_size(index.file_size)
    content = machine.run(io.BytesIO(archive.open(index).read(index.file_size)))
    folder = index.filename.removesuffix("data.pkl")
    has_order = f"{folder}byteorder" in archive.namelist()
    is_big_endian = has_order and archive.open(f"{folder}byteorder").read(3) == b"big"
    for key, storage in machine.storages.items():
        member = archive.getinfo(f"{folder}data/{key}")
        require(member.file_size >= storage.size, "it is cut short")
        file.seek(member.header_offset)
        storage.start = sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))) + file.tell()
        storage.size, storage.crc = member.file_size, member.CRC
        storage.deflated_size = member.compress_size if member.compress_type else None
        storage.is_big_endian = is_big_endian
    return content


def _index_legacy(file: _Limited, machine: "_Machine") -> Any:
    start = io.BytesIO(file.read(file.max_bytes))
    require(machine.run(start) == _LEGACY_MAGIC, "it is a pickle, but not torch's")
    _, _, content, order = (machine.run(start) for _ in range(4))
    position = start.tell()
    for key in order:  # each has its length in 8 bytes, and then its values
        require(_is_name(key))
        machine.storages[key].start = position + 8
        position += 8 + machine.storages[key].size
    require(all(storage.start for storage in machine.storages.values()), "it is cut short")
    return content


class _Machine:
    """Pickle's stack machine. A malformed program raises a built-in error."""

    def __init__(self, max_instructions: int) -> None:
        self.storages: dict[str, Storage] = {}
        self._limit, self._count = max_instructions, 0

    def run(self, data: io.BytesIO) -> Any:
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(data):
            self._spend(1)
            self._step(opcode.name.removeprefix("SHORT_").replace("BIN", ""), argument)
        return self._stack.pop()

    def _spend(self, instructions: int) -> None:
        self._count += instructions
        if self._count > self._limit:
            raise WeightFileError(f"its index has over {self._limit:,} instructions")

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "PUT" | "LONG_PUT" | "MEMOIZE":
                index = len(self._memo) if argument is None else argument
                require(0 <= index <= self._limit)
                self._memo[index] = stack[-1]
            case "GET" | "LONG_GET":
                stack.append(self._memo[argument])
            case _ if _LITERALS.fullmatch(name):
                stack.append(argument)
            case "MARK":
                self._marked.append(stack)
                self._stack = []
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                count = int(name[-1]) if name[-1].isdigit() else 0
                stack.append(tuple(reversed([stack.pop() for _ in range(count)])))
            case "TUPLE":
                self._stack = self._marked.pop()
                self._stack.append(tuple(stack))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "APPEND" | "SETITEM":
                items = [stack.pop() for _ in range(1 if name == "APPEND" else 2)]
                _fill(stack[-1], items[::-1])
            case "APPENDS" | "SETITEMS" | "ADDITEMS":
                self._stack = self._marked.pop()
                _fill(self._stack[-1], stack)
            case "GLOBAL":
                stack.append(_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                stack.append(_global(name=stack.pop(), module=stack.pop()))
            case "REDUCE" | "NEWOBJ":
                stack.append(self._call(arguments=stack.pop(), function=stack.pop()))
            case "BUILD":
                state = stack.pop()
                if type(stack[-1]) is type(state) is dict and "_parameters" in state:
                    stack[-1][""] = state["_parameters"]
            case "PERSID":
                # The old format names a module's class in this way, along with its source.
                kind, first, *rest = stack.pop()[:6]
                stack.append(first if kind == "module" else self._storage(first, *rest))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name not in ("PROTO", "FRAME", "STOP"):
                raise unsafe(f"it uses pickle's {name}")

    def _call(self, function: Any, arguments: Any) -> Any:
        require(isinstance(function, _Global) and type(arguments) is tuple)
        if function.role == "tensor with attributes":
            function, _, arguments, _ = arguments
        match function.role:
            case "tensor":
                return _tensor(function.name, arguments)
            case "first argument":
                return arguments[0]
            case "ordered dict" if arguments:  # as Python 2 wrote one
                self._spend(len(arguments[0]))
                mapping: dict[str, Any] = {}
                _fill(mapping, [item for key, value in arguments[0] for item in (key, value)])
                return mapping
        return {} if function.role in ("dict", "ordered dict") else FOREIGN

    def _storage(self, kind: Any, key: Any, device: Any, count: Any, part: Any = None) -> View:
        """Return a storage as a flat tensor. Until torch 1.0, a file could name a `part` of one."""
        _, first, length = part or (key, 0, count)
        require(isinstance(kind, _Global) and _is_name(key) and _are_counts((count, first, length)))
        dtype = "uint8" if re.match("QU?Int[248]", kind.name) else _STORAGE_DTYPES[kind.name]
        item_size = DTYPES[dtype][0]
        storage = self.storages.setdefault(key, Storage(count * item_size))
        return _view(View(storage, dtype, ()), first, (length,), (1,))


def _global(module: str, name: str) -> _Global:
    dotted = ".".join((module[:80], name[:80]))
    role = next((role for role, names in _ROLE_PATTERNS.items() if names.fullmatch(dotted)), None)
    if role is None:
        raise unsafe(f"it names {dotted!r}")
    return _Global(role, name[:80])


def _fill(container: Any, items: list[Any]) -> None:
    """Add items to a list, or keys and values in turn to a dictionary. Others drop them."""
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            # As text, since hashing nested tuples can take any time and overflow the stack.
            if _is_name(key) or (isinstance(key, int) and key.bit_length() < 64):
                container[str(key)] = value
    elif isinstance(container, list):
        container.extend(items)


def _tensor(function: str, arguments: tuple[Any, ...]) -> Any:
    whole, offset, shape, strides = arguments[:4]
    require(isinstance(whole, View), "a tensor's shape is damaged")
    dtype = arguments[6].name if function.endswith("v3") else whole.dtype
    is_flagged = isinstance(arguments[-1], dict) and arguments[-1]  # as negated or conjugated
    if dtype not in DTYPES or is_flagged:
        return FOREIGN
    return _view(whole._replace(dtype=dtype), offset, shape, strides)


def _view(whole: View, offset: Any, shape: Any, strides: Any) -> View:
    """Return a tensor inside another, given an offset and strides that count elements."""
    require(all(map(_are_counts, ((offset,), shape, strides))), "a tensor's shape is damaged")
    size = DTYPES[whole.dtype][0]
    offset, strides = whole.offset + offset * size, tuple(stride * size for stride in strides)
    if 0 in shape:
        return View(whole.storage, whole.dtype, shape)
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    require(last + size <= whole.storage.size, "a tensor reaches past its data")
    return View(whole.storage, whole.dtype, shape, offset, strides)


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and len(key) <= MAX_KEY_LENGTH


def _are_counts(values: Any) -> bool:
    is_short = type(values) is tuple and len(values) <= 32
    return is_short and all(type(value) is int and 0 <= value < 2**40 for value in values)
