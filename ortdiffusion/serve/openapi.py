"""Describing bodies for /openapi.json. The routes parse their own, so FastAPI can't."""

from collections.abc import Mapping
from typing import Any

import pydantic

from ortdiffusion.serve.errors import ErrorBody

EVENTS = "text/event-stream"
ERRORS: dict[int | str, dict[str, Any]] = {
    "default": {"model": ErrorBody, "description": "The cause, and a remedy."}
}
SECURITY: dict[str, Any] = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "basic": {"type": "http", "scheme": "basic", "description": "The key is the password."},
}


def body_of(
    *models: type[pydantic.BaseModel],
    optional: Mapping[str, Any] | None = None,
    takes_forms: bool = False,
    streams: bool = False,
) -> dict[str, Any]:
    """Return a route's `openapi_extra`, for the models' fields and these further ones."""
    schemas = [each.model_json_schema() for each in models]
    further = {n: pydantic.TypeAdapter(kind).json_schema() for n, kind in (optional or {}).items()}
    schema = {
        "type": "object",
        "properties": further | {n: p for each in schemas for n, p in each["properties"].items()},
        "required": [name for each in schemas for name in each.get("required", ())],
    }
    kinds = ("application/json", "multipart/form-data")[: 1 + takes_forms]
    content = {kind: {"schema": schema} for kind in kinds}
    events = {"responses": {"200": {"content": {EVENTS: {"schema": {"type": "string"}}}}}}
    return {"requestBody": {"required": True, "content": content}, **(events if streams else {})}
