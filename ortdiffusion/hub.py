"""What export and runtime both need from the Hugging Face hub: its names and its failures."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ortdiffusion.errors import DownloadError, ModelError, OrtDiffusionError, first_line


def is_hub_id(name: str) -> bool:
    """Whether this reads as `owner/name` and not as a mistyped path."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        return False
    owner = name.partition("/")[0]
    is_file_name = name.endswith((".safetensors", ".ckpt", ".bin", ".pt", ".onnx"))
    return owner != "models" and not Path(owner).is_dir() and not is_file_name


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except OrtDiffusionError:
        raise
    except Exception as error:  # the transport's own exceptions differ between hub versions
        # The client reports some refusals as "not in the cache", with the refusal as the cause.
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise _explain(repository, cause or error) from error


def _explain(repository: str, error: BaseException) -> OrtDiffusionError:
    from huggingface_hub import errors

    login = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            f"then {login}."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repository} has no such revision. Check --revision.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(
            f"There is no folder or hub repository {repository}. Check the name; "
            f"if it is private, {login}."
        )
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403):
        return ModelError(
            f"The hub refused access to {repository} ({status}). Check that your account and "
            f"network may read it and {login}, or give a local folder."
        )
    if status == 429:
        return DownloadError(
            f"The hub is limiting requests for {repository}. Wait some minutes, or {login} for a "
            "higher limit, then run the same command again: finished files are kept."
        )
    return DownloadError(
        f"Can't download {repository}: {first_line(error)}. Check the connection and free disk "
        "space, then run the same command again: finished files are kept."
    )
