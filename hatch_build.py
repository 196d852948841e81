"""Builds the CPU kernels' hook with the package. Without a C compiler, the package goes without."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging.tags import platform_tags

_SOURCE = Path("ortdiffusion/runtime/kernels/hook.c")
_HOOK = _SOURCE.with_suffix(".native")


class HookBuilder(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = Path(tempfile.mkdtemp())
        try:
            built = _compile(Path(self.root, _SOURCE), self._folder)
        except Exception as error:  # each system's compiler is missed in its own way
            self.app.display_warning(
                f"The CPU kernels are left out, for want of a compiler: {error}"
            )
            return
        if version == "editable":
            # A new file, since a running process may have the old one mapped.
            Path(self.root, _HOOK).unlink(missing_ok=True)
            shutil.copy(built, Path(self.root, _HOOK))
            return
        build_data["force_include"][str(built)] = _HOOK.as_posix()
        # It calls no library, not even Python's.
        platform = next(tag for tag in platform_tags() if "manylinux" not in tag)
        build_data.update(pure_python=False, tag=f"py3-none-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self._folder)


def _compile(source: Path, folder: Path) -> Path:
    from setuptools._distutils import ccompiler, sysconfig

    compiler = ccompiler.new_compiler()
    sysconfig.customize_compiler(compiler)
    objects = compiler.compile([str(source)], output_dir=str(folder))
    compiler.link_shared_object(objects, str(folder / _HOOK.name))
    return folder / _HOOK.name
