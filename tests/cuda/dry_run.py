"""Runs a command on the real onnxruntime-gpu wheel, over CUDA libraries that compute nothing.

The wheel is installed and the libraries are built on first use. See docs/internals/cuda.md.
"""

import argparse
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FOLDER_VARIABLE = "ORTDIFFUSION_DRY_RUN_FOLDER"  # where wheels and libraries are kept
LIBRARIES_VARIABLE = "ORTDIFFUSION_DRY_RUN"  # set for the command
STAND_IN, CUDNN = "libstand_in.so", "libcudnn.so.9"

# Which arguments of a library's function are buffers on the card.
_BUFFERS = {
    "cublasGemmBatchedEx": (7, 10, 14),
    "cublasGemmEx": (7, 10, 14),
    "cublasGemmStridedBatchedEx": (7, 11, 16),
    "cublasLtMatmul": (3, 5, 8, 10),
    "cublasSgeam": (6, 9, 11),
    "cublasSgemmBatched": (7, 9, 12),
    "cublasSgemmStridedBatched": (7, 10, 14),
    "cublasSgemm_v2": (7, 9, 12),
    "cudaMemsetAsync": (0,),
    "cudnnAddTensor": (3, 6),
    "cudnnBatchNormalizationForwardTraining": (5, 7),
    "cudnnReduceTensor": (8, 11),
    "cudnnSoftmaxForward": (5, 8),
}
_DECLARATIONS = "void stand_in_count(const char*); void stand_in_compute_with(long);\n"


def version_of(wheel):
    """`oldest` is the floor of the [gpu] extra, and `newest` the version in constraints.txt."""
    places = {"oldest": "pyproject.toml", "newest": "constraints.txt"}
    if wheel not in places:
        return wheel
    text = (ROOT / places[wheel]).read_text()
    return re.search(r"onnxruntime-gpu(?:\[.*\]>=|==)([\d.]+)", text)[1]


def install_wheel(version, folder):
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", folder, f"onnxruntime-gpu=={version}"], check=True)


def build_libraries(wheel, folder):
    """The stand-in, and under each of CUDA's names a library with the functions that it lacks."""
    folder.mkdir()
    stand_in = [HERE / "stand_in.cc", "-std=c++17", "-O1", "-Wall", "-Werror"]
    _compile("g++", folder / STAND_IN, stand_in)
    written = set(_output("nm", "-Dj", "--defined-only", folder / STAND_IN).split())
    for library, functions in _imports(wheel).items():
        source, versions = folder / f"{library}.c", folder / f"{library}.versions"
        source.write_text(_DECLARATIONS + "".join(map(_definition, sorted(functions - written))))
        versions.write_text(f"{library} {{ global: *; }};")
        linking = [f"-Wl,--version-script={versions},--no-as-needed", folder / STAND_IN]
        _compile("gcc", folder / library, [source, *linking])


def _imports(wheel):
    """The functions that the CUDA provider takes from each library."""
    provider = wheel / "onnxruntime" / "capi" / "libonnxruntime_providers_cuda.so"
    linked = re.findall(r"\[(libcu.+)\]", _output("readelf", "-d", provider))
    imports = {library: set() for library in (*linked, "libcuda.so.1", CUDNN)}
    # `preload_dlls` opens these two as well.
    is_cuda_12 = "libcudart.so.12" in linked
    imports.setdefault("libcufft.so.11" if is_cuda_12 else "libcufft.so.12", set())
    imports["libnvrtc.so.12" if is_cuda_12 else "libnvrtc.so.13"] = set()
    for symbol in _output("nm", "-Dj", "--undefined-only", provider).split():
        function, _, library = symbol.partition("@")
        if re.match(r"_*cu", function):
            imports[library or "libcuda.so.1"].add(function)
    # Newer wheels look cuDNN's functions up by name.
    names = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())
    imports[CUDNN] |= {name.decode() for name in names}
    return imports


def _definition(function):
    if re.fullmatch(r"cu[a-z]+Get(Error|Status)(String|Name)", function):
        return f'const char* {function}(void) {{ return "an error of the dry run"; }}\n'
    if "Create" in function:  # any handle but null will do
        return f"int {function}(long* handle) {{ static long last; *handle = ++last; return 0; }}\n"
    if buffers := _BUFFERS.get(function):
        parameters = ", ".join(f"long a{place}" for place in range(max(buffers) + 1))
        uses = " ".join(f"stand_in_compute_with(a{place});" for place in buffers)
        return (
            f'int {function}({parameters}) {{ stand_in_count("{function}"); {uses} return 0; }}\n'
        )
    return f"int {function}(void) {{ return 0; }}\n"


def _compile(compiler, library, arguments):
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library]
    subprocess.run([compiler, *options, *arguments], check=True)


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _made(folder, make):
    """The folder, which is whole or absent."""
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.{os.getpid()}")
        partial.parent.mkdir(parents=True, exist_ok=True)
        make(partial)
        partial.rename(folder)
    return folder


def environment(version):
    home = Path(os.environ.get(FOLDER_VARIABLE) or ROOT / ".cuda-dry-run").resolve() / version
    wheel = _made(home / "wheel", lambda folder: install_wheel(version, folder))
    sources = b"".join((HERE / name).read_bytes() for name in ("stand_in.cc", "dry_run.py"))
    libraries = home / f"libraries-{hashlib.sha256(sources).hexdigest()[:8]}"
    _made(libraries, lambda folder: build_libraries(wheel, folder))

    def first_in(variable, folder):
        return {variable: os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))}

    return {
        **os.environ,
        **first_in("PATH", Path(sys.executable).parent),
        **first_in("PYTHONPATH", wheel),
        **first_in("LD_LIBRARY_PATH", libraries),
        LIBRARIES_VARIABLE: str(libraries),
        "ORT_DISABLE_TELEMETRY": "1",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", default="newest", help="newest, oldest or a version")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    arguments = parser.parse_args()
    if not arguments.command:
        parser.error("name a command to run")
    version = version_of(arguments.wheel)
    variables = environment(version)
    print(f"Dry run of onnxruntime-gpu {version}: values and times mean nothing.", file=sys.stderr)
    os.execvpe(arguments.command[0], arguments.command, variables)


if __name__ == "__main__":
    main()
