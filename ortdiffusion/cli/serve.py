"""`ortdiffusion serve`."""

import ipaddress
import socket
from functools import partial
from typing import Annotated, Any

from typer import Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import report
from ortdiffusion.errors import InputError

_server = partial(Option, rich_help_panel="Server")


@flags.with_flags(flags.SHARED, only=flags.PIPELINE)
def serve(
    model: flags.Model = None,
    host: Annotated[str, _server(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _server(help="The port to listen on. 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, _server(envvar="ORTDIFFUSION_API_KEY", help="The key that clients must send.")
    ] = None,
    queue: Annotated[int, _server(help="How many requests may wait.")] = 16,
    max_pixels: Annotated[
        int | None,
        _server(help="The largest image. Default: four times the model's area, or 1792 x 1024."),
    ] = None,
    **given: Any,
) -> None:
    """Serve OpenAI's image API."""
    from ortdiffusion import Pipeline
    from ortdiffusion.serve import create_app

    options = flags.pipeline_options(model, given)
    with _listen(host, port) as listener, Pipeline(**options) as pipeline:
        app = create_app(pipeline, api_key=api_key, queue=queue, max_pixels=max_pixels)
        address, port = listener.getsockname()[:2]
        if api_key is None and not ipaddress.ip_address(address).is_loopback:
            report("Warning", "Anyone who can reach this port can draw. Add --api-key.")
        print(f"http://{f'[{address}]' if ':' in address else address}:{port}/v1", flush=True)
        import uvicorn

        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Can't listen on {host}, port {port}: {reason}. Change --host or --port."
        ) from error
