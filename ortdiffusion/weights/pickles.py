"""torch's pickled files, read without torch and without running anything that they name.

`pickle` itself isn't used: even with its classes restricted, a few bytes can make it allocate
gigabytes or overflow the stack. Here each instruction only builds plain containers.
"""

import io
import math
import pickletools
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

MAX_INDEX_BYTES = 4 * 10**6  # for the pickle itself, and for an archive's list of files
MAX_INSTRUCTIONS = 500_000  # a tensor takes about 30
MAX_DEPTH = 8
MAX_EXPANSION = 8  # how many times its own size a file's tensors may take
_MAX_KEY_LENGTH = 1000
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# By the name of a storage's class or of a dtype: safetensors' name for the type, and its size.
_TYPES = {
    name: (kind, size)
    for kind, size, *names in (
        ("F64", 8, "DoubleStorage", "float64"),
        ("F32", 4, "FloatStorage", "float32"),
        ("F16", 2, "HalfStorage", "float16"),
        ("BF16", 2, "BFloat16Storage", "bfloat16"),
        ("F8_E4M3", 1, "float8_e4m3fn"),
        ("F8_E5M2", 1, "float8_e5m2"),
        ("I64", 8, "LongStorage", "int64"),
        ("I32", 4, "IntStorage", "int32"),
        ("I16", 2, "ShortStorage", "int16"),
        ("I8", 1, "CharStorage", "int8"),
        ("U8", 1, "ByteStorage", "UntypedStorage", "uint8"),
        ("BOOL", 1, "BoolStorage", "bool"),
    )
    for name in names
}
_ROLES = {
    "collections OrderedDict": "mapping",
    "torch.nn.modules.container ParameterDict": "mapping",  # in the first textual inversions
    **{f"torch._utils _rebuild_tensor{end}": "tensor" for end in ("", "_v2", "_v3")},
    **{f"torch._utils _rebuild_parameter{end}": "parameter" for end in ("", "_with_state")},
    **{f"{module} {name}": "type" for module in ("torch", "torch.storage") for name in _TYPES},
    # Plain values that trainers keep beside the tensors. They are never built.
    **{f"{module} set": "ignored" for module in ("builtins", "__builtin__")},
    **{
        f"numpy.{core}.multiarray {name}": "ignored"
        for core in ("core", "_core")
        for name in ("scalar", "_reconstruct")
    },
    **dict.fromkeys(
        ("numpy dtype", "numpy ndarray", "_codecs encode", "torch Size", "torch device"), "ignored"
    ),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_SET": None}
_LITERALS = ("INT", "LONG", "LONG1", "LONG4", "FLOAT", "STRING", "UNICODE", "UNICODE8", "BYTES")


class UnsafeError(ValueError):
    """The file names something other than tensors and plain containers."""


class _Global(NamedTuple):
    role: str
    name: str


class Storage(NamedTuple):
    key: str
    kind: str
    item_size: int
    size: int  # in bytes


class View(NamedTuple):
    """A tensor, as a stretch of a storage. The offset and the strides count elements."""

    storage: Storage
    kind: str
    item_size: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class PickleFile:
    """A file from `torch.save`, as a zip archive or in the format from before torch 1.6.

    Tensors in nested dictionaries are named by their keys, joined with dots.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._storages = path, dict[str, Storage]()
        self._places: dict[str, int | str] = {}  # of each storage: an offset, or a member
        with _Limited(path) as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            content = self._open_zip(file) if is_zip else self._open_legacy(file)
        self.views: dict[str, View] = {}
        for name, view in _flattened(content, "", 0, set()):
            if self.views.setdefault(name, view) is not view:
                raise ValueError(f"it has two tensors named {name[:80]}")
        self.wrapper = _wrapper(content, self.views)
        stored = sum(each.size for each in self._storages.values())
        viewed = sum(math.prod(each.shape) * each.item_size for each in self.views.values())
        self.size = max(stored, viewed)
        if self.size > MAX_EXPANSION * path.stat().st_size + 2**20:
            raise ValueError(f"its tensors would take over {MAX_EXPANSION} times its size")

    def read(self) -> Iterator[tuple[str, View, bytes]]:
        """Yield each tensor with its storage's bytes."""
        with _Limited(self._path) as file:
            is_zip = any(isinstance(place, str) for place in self._places.values())
            archive = zipfile.ZipFile(file) if is_zip else None
            file.is_limited, held, data = False, None, b""
            for name, view in sorted(self.views.items(), key=lambda each: each[1].storage):
                if view.storage != held:
                    held, place = view.storage, self._places[view.storage.key]
                    if archive:
                        with archive.open(str(place)) as member:
                            data = member.read(held.size)
                    else:
                        file.seek(int(place))
                        data = file.read(held.size)
                    _require(len(data) == held.size, "it is cut short")
                yield name, view, data

    def _open_zip(self, file: "_Limited") -> Any:
        archive = zipfile.ZipFile(file)
        index = next((n for n in archive.namelist() if n.endswith("/data.pkl")), None)
        if index is None:
            raise ValueError("it is a zip archive, but not torch's, so it needs unpacking")
        methods = {each.compress_type for each in archive.infolist()}
        _require(methods <= {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}, "it is packed unusually")
        folder = index.removesuffix("data.pkl")
        if f"{folder}byteorder" in archive.namelist():
            _require(archive.open(f"{folder}byteorder").read(6) == b"little", "it is big-endian")
        size = archive.getinfo(index).file_size
        _require(size <= MAX_INDEX_BYTES, f"its index has over {MAX_INDEX_BYTES:,} bytes")
        content = _Machine(self._storages).run(io.BytesIO(archive.open(index).read(size)))
        for key, storage in self._storages.items():
            self._places[key] = member = f"{folder}data/{key}"
            _require(archive.getinfo(member).file_size >= storage.size, "it is cut short")
        return content

    def _open_legacy(self, file: "_Limited") -> Any:
        start, machine = io.BytesIO(file.read(MAX_INDEX_BYTES)), _Machine(self._storages)
        _require(machine.run(start) == _LEGACY_MAGIC, "it is a pickle, but not torch's")
        _, _, content, order = (machine.run(start) for _ in range(4))
        at = start.tell()
        for key in order:  # each has its length, and then its bytes
            _require(_is_name(key), "its index is damaged")
            self._places[key] = at + 8
            at += 8 + self._storages[key].size
        is_whole = at <= self._path.stat().st_size and len(self._places) == len(self._storages)
        _require(is_whole, "it is cut short")
        return content


class _Limited(io.BufferedReader):
    """A file that refuses large reads, since `zipfile` would take a list of files of any size."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path))
        self.is_limited = True

    def read(self, size: int | None = -1) -> bytes:
        is_large = self.is_limited and (size or 0) > MAX_INDEX_BYTES
        _require(not is_large, f"its index has over {MAX_INDEX_BYTES:,} bytes")
        return super().read(size)


class _Machine:
    """Pickle's stack machine. A malformed program raises a built-in error."""

    def __init__(self, storages: dict[str, Storage]) -> None:
        self._storages, self._count = storages, 0

    def run(self, data: io.BytesIO) -> Any:
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        for opcode, argument, _ in pickletools.genops(data):
            self._count += 1
            if self._count > MAX_INSTRUCTIONS:
                raise ValueError(f"its index has over {MAX_INSTRUCTIONS:,} instructions")
            self._step(opcode.name.removeprefix("SHORT_").replace("BIN", ""), argument)
        return self._stack.pop()

    def _step(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case "PUT" | "LONG_PUT" | "MEMOIZE":
                index = len(self._memo) if argument is None else argument
                _require(0 <= index <= MAX_INSTRUCTIONS, "its index is damaged")
                self._memo[index] = stack[-1]
            case "GET" | "LONG_GET":
                stack.append(self._memo[argument])
            case _ if name in _LITERALS or name in ("INT1", "INT2"):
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
            case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS":
                self._fill(name)
            case "GLOBAL":
                stack.append(_global(argument))
            case "STACK_GLOBAL":
                last, module = stack.pop(), stack.pop()
                stack.append(_global(" ".join((module[:80], last[:80]))))
            case "REDUCE" | "NEWOBJ":
                arguments = stack.pop()
                stack.append(_called(stack.pop(), arguments))
            case "BUILD":
                if isinstance(state := stack.pop(), dict) and "_parameters" in state:
                    _require(isinstance(stack[-1], dict), "its index is damaged")
                    stack[-1][""] = state["_parameters"]
            case "PERSID":
                # The old format names a module's class in this way, along with its source.
                kind, first, *rest = stack.pop()[:6]
                stack.append(first if kind == "module" else self._storage(first, *rest))
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name not in ("PROTO", "FRAME", "STOP"):
                raise UnsafeError(f"it uses pickle's {name}")

    def _fill(self, name: str) -> None:
        if name.endswith("S"):
            items, self._stack = self._stack, self._marked.pop()
        else:
            items = [self._stack.pop() for _ in range(1 if name == "APPEND" else 2)][::-1]
        if name.startswith("APPEND"):
            self._stack[-1].extend(items)
        elif name.startswith("SET"):
            for key, value in zip(items[::2], items[1::2], strict=True):
                # As text, since hashing nested tuples can take any time and overflow the stack.
                if _is_name(key) or (isinstance(key, int) and key.bit_length() < 64):
                    dict.__setitem__(self._stack[-1], str(key), value)
                else:
                    _require(not isinstance(value, View), "a tensor has no proper name")

    def _storage(self, kind: Any, key: Any, device: Any, count: Any, view: Any = None) -> Any:
        is_plain = isinstance(kind, _Global) and _is_name(key) and view is None
        _require(is_plain and _are_counts((count,)), "its index is damaged")
        name, size = _TYPES[kind.name]
        return self._storages.setdefault(key, Storage(key, name, size, count * size))


def _global(name: str) -> _Global:
    if name not in _ROLES:
        raise UnsafeError(f"it names {name[:80].replace(' ', '.')!r}")
    return _Global(_ROLES[name], name.partition(" ")[2])


def _called(function: Any, arguments: Any) -> Any:
    _require(isinstance(function, _Global) and type(arguments) is tuple, "its index is damaged")
    if function.role == "mapping":
        _require(not arguments, "its index is damaged")
        return {}
    if function.role == "parameter":
        return arguments[0]
    if function.role != "tensor":
        return None
    storage, offset, shape, strides = arguments[:4]
    is_plain = isinstance(storage, Storage) and all(map(_are_counts, ((offset,), shape, strides)))
    _require(is_plain, "a tensor's shape is damaged")
    kind, size = storage.kind, storage.item_size
    if function.name.endswith("v3"):
        kind, size = _TYPES[arguments[6].name]
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    _require(0 in shape or (last + 1) * size <= storage.size, "a tensor reaches past its data")
    return View(storage, kind, size, offset, shape, strides)


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and len(key) <= _MAX_KEY_LENGTH


def _are_counts(values: Any) -> bool:
    is_short = type(values) is tuple and len(values) <= 8
    return is_short and all(type(each) is int and 0 <= each < 2**40 for each in values)


def _flattened(value: Any, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, View]]:
    if isinstance(value, View):
        yield name, value
    elif isinstance(value, dict) and value and id(value) not in seen:
        _require(depth < MAX_DEPTH, f"its dictionaries nest over {MAX_DEPTH} deep")
        seen.add(id(value))
        for key, each in value.items():
            if isinstance(each, View | dict):
                _require(len(name) + len(key) <= _MAX_KEY_LENGTH, "a tensor's name is too long")
                yield from _flattened(each, ".".join(filter(None, (name, key))), depth + 1, seen)


def _wrapper(content: Any, names: Collection[str]) -> str:
    """Return the keys, each with its dot, of the nested dictionaries that hold all the tensors."""
    wrapper, first = "", next(iter(names), "")
    while isinstance(content, dict):
        inner = (key for key, each in content.items() if isinstance(each, dict))
        key = next((key for key in inner if first.startswith(f"{wrapper}{key}.")), None)
        if key is None or not all(name.startswith(f"{wrapper}{key}.") for name in names):
            break
        wrapper, content = f"{wrapper}{key}.", content[key]
    return wrapper


def _require(condition: bool, fault: str) -> None:
    if not condition:
        raise ValueError(fault)
