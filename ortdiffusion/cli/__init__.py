"""The command line: parsing and display only. Commands import late, to keep `--help` quick."""

import sys
from collections.abc import Callable, Collection
from typing import Annotated

import typer

from ortdiffusion import __version__
from ortdiffusion.cli import export, generate, info, serve
from ortdiffusion.cli.display import report, start_logging
from ortdiffusion.cli.options import GroupedCommand, own_flag
from ortdiffusion.errors import InputError, OrtDiffusionError, first_line

_COMMANDS: tuple[Callable[..., None], ...] = (
    generate.generate,
    generate.upscale,
    export.export,
    generate.batch,
    serve.serve,
    info.models,
    info.info,
    info.doctor,
    export.compare,
    info.pack,
    export.replace,
    export.merge,
)


def make_app(arguments: Collection[str] | None = None) -> typer.Typer:
    """Return the app. With `arguments`, only the commands that they name get their flags."""
    # Plain help: importing rich for it would double the wait.
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    for command in _COMMANDS:
        if arguments is not None and command.__name__ not in arguments:
            app.command(command.__name__, help=command.__doc__)(lambda: None)  # only to be listed
            continue
        kind = generate.BatchCommand if command is generate.batch else GroupedCommand
        takes_aliases = command in (generate.generate, generate.batch)
        settings = {"token_normalize_func": own_flag} if takes_aliases else None
        app.command(cls=kind, context_settings=settings)(command)
    return app


def _show_version(is_given: bool) -> None:
    if is_given:
        print(f"ortdiffusion {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks.")] = False,
) -> None:
    """Export diffusion models to ONNX, and generate images without PyTorch."""


def main(arguments: list[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    # Taken here so that it works after the command's name too.
    debug = "--debug" in arguments[: arguments.index("--") if "--" in arguments else None]
    if debug:
        arguments.remove("--debug")
    start_logging()
    try:
        make_app(arguments)(arguments, prog_name="ortdiffusion")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if debug:
            raise
        if isinstance(error, OrtDiffusionError):
            report("Error", error.template)
        else:
            cause = f"{type(error).__name__}: {first_line(error)}"
            report("Error", f"{cause}. Run again with --debug for the details.")
        sys.exit(2 if isinstance(error, InputError) else 1)
