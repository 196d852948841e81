"""What export and runtime both need from the Hugging Face hub: its names and its failures."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from ortdiffusion.errors import DownloadError, ModelError, OrtDiffusionError, first_line
from ortdiffusion.messages import option

WEIGHT_SUFFIXES = (".safetensors", ".sft", ".gguf", ".ckpt", ".bin", ".pt", ".pth")
_HOSTS = r"hf:/|(https?://)?(www\.)?(huggingface|hf)\.co"
_PAGE = re.compile(
    r"(?P<repository>[\w.-]+/[\w.-]+)"
    r"(/(tree|blob|resolve|raw|commit)/(?P<revision>refs/\w+/[^/]+|[^/]+))?(/(?P<path>.+))?"
)
_LOGIN = "set HF_TOKEN or run `hf auth login`"
_TOKENS_PAGE = "https://huggingface.co/settings/tokens"
_NARROW_TOKEN = "access to public gated repositories"  # as the hub words that refusal


class HubPath(NamedTuple):
    repository: str
    revision: str | None = None
    path: str = ""  # of a file or folder inside it

    @property
    def is_file(self) -> bool:
        return self.path.lower().endswith(WEIGHT_SUFFIXES)


def parse_hub_path(name: object) -> HubPath | None:
    """Read `owner/name`, `owner/name/file.safetensors`, or an address of the hub's pages."""
    if not isinstance(name, str) or os.path.exists(name):  # noqa: PTH110 (takes impossible names)
        return None
    hosts = "|".join(filter(None, (_HOSTS, re.escape(os.getenv("HF_ENDPOINT", "").rstrip("/")))))
    if address := re.fullmatch(rf"(?:{hosts})/(?P<rest>[^?#]*)([?#].*)?", name.strip(), re.I):
        page = _PAGE.fullmatch(unquote(address["rest"]).rstrip("/"))
        if not page or page["repository"].startswith(("datasets/", "spaces/")):
            raise ModelError(f"{name} isn't the page of a model. Copy the address of one.")
        # A config's page stands for its folder.
        path = re.sub(r"(^|/)[^/]*\.(json|md)$", "", page["path"] or "")
        return HubPath(page["repository"], page["revision"], path)
    if "://" in name:
        raise ModelError(
            f"{name} isn't on the Hugging Face hub. Download the file, and give its path."
        )
    page = _PAGE.fullmatch(name)
    if page and is_hub_id(page["repository"]):
        place = HubPath(page["repository"], page["revision"], page["path"] or "")
        return place if place.is_file or place.revision or not place.path else None
    return None


def hub_path_at(name: object, revision: str | None) -> HubPath | None:
    """Return `parse_hub_path` of the name, at a revision that was given apart from it."""
    place = parse_hub_path(name)
    if place and revision and place.revision not in (None, "main", revision):
        raise ModelError(
            f"{name} names the revision {place.revision}. Leave out {option('revision')}.",
            field="revision",
        )
    return place and place._replace(revision=revision or place.revision)


def is_hub_id(name: str) -> bool:
    """Return whether a name reads as `owner/name` and not as a mistyped path."""
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
        return False
    owner = name.partition("/")[0]
    is_file_name = name.endswith((*WEIGHT_SUFFIXES, ".onnx"))
    return owner != "models" and not Path(owner).is_dir() and not is_file_name


@contextmanager
def hub_errors(repository: str) -> Iterator[None]:
    """Turn the hub client's failures into our errors, each with its remedy."""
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

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError) or (status == 403 and _NARROW_TOKEN in str(error)):
        return _gated(repository, error, status)
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repository} has no such revision. Name a branch, tag or commit of it.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return ModelError(
            f"There is no folder or hub repository {repository}. Check the name; "
            f"if it is private, {_LOGIN}."
        )
    if status in (401, 403):
        return ModelError(
            f"The hub refused access to {repository} ({status}). Check that your account and "
            f"network may read it and {_LOGIN}, or give a local folder."
        )
    if status == 429:
        return DownloadError(
            f"The hub is limiting requests for {repository}. Wait some minutes, or {_LOGIN} for a "
            "higher limit, then run the same command again: finished files are kept."
        )
    return DownloadError(
        f"Can't download {repository}: {first_line(error)}. Check the connection and free disk "
        "space, then run the same command again: finished files are kept."
    )


def _gated(repository: str, error: BaseException, status: int | None) -> ModelError:
    """Return the remedy that fits. The hub answers 401 to a stranger, and 403 to an account."""
    from huggingface_hub import get_token

    accept = f"Accept its terms at https://huggingface.co/{repository}"
    if _NARROW_TOKEN in str(error):
        cause = "your token may not read gated models"
        remedy = f"Allow that at {_TOKENS_PAGE}. {accept} too, if you haven't."
    elif status == 403:
        cause = "your token's account has no access to it"
        remedy = (
            f"{accept} with the account that `hf auth whoami` names. If you have, its owners have "
            "yet to approve."
        )
    elif get_token():
        cause = "the hub didn't accept your token"
        remedy = (
            f"{accept}, make a new token at {_TOKENS_PAGE}, then set HF_TOKEN to it, or unset "
            "that and run `hf auth login`."
        )
    else:
        cause, remedy = "you aren't logged in", f"{accept}, then {_LOGIN}."
    return ModelError(f"{repository} is gated, and {cause}. {remedy}")
