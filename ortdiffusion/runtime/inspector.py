"""Running an export for the exporter, which checks and measures it before it is published."""

from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from ortdiffusion.arrays import Tensors, to_pixels
from ortdiffusion.imaging import read_image
from ortdiffusion.manifest import Manifest
from ortdiffusion.request import Request
from ortdiffusion.runtime import vae
from ortdiffusion.runtime.engine.binding import to_host
from ortdiffusion.runtime.engine.selection import find_provider
from ortdiffusion.runtime.engine.session_pool import SessionPool
from ortdiffusion.runtime.generation.inputs import CallerArrays
from ortdiffusion.runtime.generation.loop import generate
from ortdiffusion.runtime.generation.plan import plan_run
from ortdiffusion.runtime.model import Model, Stages
from ortdiffusion.runtime.models import family_of
from ortdiffusion.runtime.results import Result, Step
from ortdiffusion.runtime.safety import is_flagged


class Inspector:
    """An open export that, unlike a `Pipeline`, may be a single part, and keeps its precision.

    It withholds no image, even if the export has a safety checker.
    """

    def __init__(
        self,
        folder: Path,
        provider: str,
        observer: Callable[[Path, Tensors], None] | None = None,
        kernels: bool = True,
    ) -> None:
        row = find_provider(provider)
        pool = SessionPool(row, threads=None, low_memory=True, exact=True, allows_kernels=kernels)
        if observer:  # a cache may be on the device
            pool.observer = lambda path, v: observer(path, {n: to_host(v[n]) for n in v})
        self.manifest = Manifest.read(folder)
        self._model = Model(folder, self.manifest, pool)

    def generate(self, request: Request, on_step: Callable[[int], None] | None = None) -> Result:
        """Generate the request's images. `on_step` is told how many steps are done."""
        for step in filter(None, self._steps(request)):
            if on_step:
                on_step(step.index)
        assert step.result is not None
        return step.result

    def denoise(self, request: Request) -> None:
        """Run the request's steps, and stop before its image is decoded."""
        is_last = False
        for step in self._steps(request):
            if is_last:
                break
            is_last = step is not None and step.index == step.total - 1

    def check_takes(self, folder: Path) -> None:
        """Raise unless the add-on in this folder fits the denoiser."""
        model, add_on = self._model, Model(folder, Manifest.read(folder), self._model.pool)
        model.edited([family_of(model).add_ons[add_on.manifest.kind].edit(model, [add_on])])

    def run(self, part: str, inputs: Tensors, file: str | None) -> Tensors:
        """Run one of a part's graphs, or without a `file` all of its stages."""
        model = self._model
        return model.run(part, inputs, file) if file else Stages(model, part, inputs)({})

    def encode_prompt(self, part: str, prompt: str) -> None:
        ids, _ = self._model.tokenizer(part)(prompt)
        self._model.run_encoder(part, ids, None)

    def see_image(self, part: str, image: Image.Image) -> None:
        self._model.run(part, {"image": to_pixels(read_image(image))})

    def check_image(self, part: str, image: Image.Image) -> None:
        is_flagged(self._model, part, image)

    def encode_image(self, image: Image.Image) -> None:
        vae.encode(self._model, to_pixels(image))

    def _steps(self, request: Request) -> Iterator[Step | None]:
        return generate(plan_run([self._model], request, request.prompt, CallerArrays()))
