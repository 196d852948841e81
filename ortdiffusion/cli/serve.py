"""`ortdiffusion serve`."""

import gc
import ipaddress
import logging
import socket
import threading
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any

from typer import Option

from ortdiffusion.cli import options as flags
from ortdiffusion.cli.display import messages, report
from ortdiffusion.errors import InputError
from ortdiffusion.messages import WARNINGS_LOGGER
from ortdiffusion.options import PIPELINE_OPTIONS

_LOOPBACK = {4: "127.0.0.1", 6: "::1"}
_server = partial(Option, rich_help_panel="Server")


@flags.with_flags(flags.shared_flags(PIPELINE_OPTIONS))
def serve(
    model: Annotated[
        list[str] | None,
        Option(
            "--model",
            "-m",
            help="A name, folder, hub id or 'demo'. Repeat it for several, of which the first is "
            "the default and takes --refiner. Default: the newest export.",
        ),
    ] = None,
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
    cors: Annotated[
        list[str] | None,
        _server(metavar="ORIGIN", help="Another site whose pages may call it. Repeatable."),
    ] = None,
    opens: Annotated[bool, _server("--open", help="Open the page in a browser.")] = False,
    **given: Any,
) -> None:
    """Serve a page for generating images, OpenAI's image API and the web UI's API."""
    from ortdiffusion import Pipeline
    from ortdiffusion.serve import create_app

    names = model or []
    setups = [flags.pipeline_options(names[0] if names else None, given)]
    setups += [flags.pipeline_options(name, given | {"refiner": None}) for name in names[1:]]
    with _listen(host, port) as listener, ExitStack() as opened:
        pipelines = [opened.enter_context(Pipeline(**setup)) for setup in setups]
        app = create_app(
            pipelines, api_key=api_key, queue=queue, max_pixels=max_pixels, cors=cors or ()
        )
        address, port = listener.getsockname()[:2]
        bound = ipaddress.ip_address(address)
        if api_key is None and not bound.is_loopback:
            report("Warning", "Anyone who can reach this port can generate images. Add --api-key.")
        print(f"{_url(address, port)}v1", flush=True)
        page = _url(_LOOPBACK[bound.version] if bound.is_unspecified else address, port)
        messages().print(f"The page is at {page}")
        for handler in logging.getLogger("ortdiffusion").handlers:
            # A caller's warnings may quote its prompts.
            handler.addFilter(lambda record: record.name != WARNINGS_LOGGER)
        if opens:  # on a thread, since a browser's command may not return until it is closed
            threading.Thread(target=_open_in_browser, args=[page], daemon=True).start()
        import uvicorn

        config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=5)
        gc.freeze()  # or each full collection would stall every answer while it walks the modules
        uvicorn.Server(config).run([listener])


def _url(address: str, port: int) -> str:
    return f"http://{f'[{address}]' if ':' in address else address}:{port}/"


def _open_in_browser(page: str) -> None:
    import webbrowser

    if not webbrowser.open(page):
        report("Warning", f"No browser could be started. Open {page} in one yourself.")


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Can't listen on {host}, port {port}: {reason}. Change --host or --port."
        ) from error
