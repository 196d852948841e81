"""The flags that several commands have in common, and the groups that `--help` shows them in."""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Option
from typer.core import TyperCommand

from ortdiffusion import options
from ortdiffusion.cli.display import messages
from ortdiffusion.messages import as_flag, worded
from ortdiffusion.options import PIPELINE_OPTIONS, option_name, request_fields


class Flag(NamedTuple):
    kind: Any
    help: str
    default: Any = None
    metavar: str | None = None


def _flag(row: options.Option, default: Any) -> Flag:
    kind: Any = row.kind
    return Flag(
        list[kind] if row.is_list else kind, worded(row.help, as_flag), default, row.metavar
    )


SHARED = {
    group: {name: _flag(row, "auto" if name == "provider" else None) for name, row in rows.items()}
    for group, rows in options.GROUPS.items()
}
Model = Annotated[
    str | None,
    Option("--model", "-m", help="A name, folder, hub id or 'demo'. Default: the newest export."),
]


def with_flags(
    groups: dict[str, dict[str, Flag]], only: Collection[str] | None = None, **defaults: Any
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that gives a command these flags. They arrive in its `**given`."""

    def add(command: Any) -> Any:
        *parameters, _ = inspect.signature(command).parameters.values()
        for group, flags in groups.items():
            for name in (name for name in flags if only is None or name in only):
                kind, text, default, metavar = flags[name]
                # What is off by default needs no --no- form.
                spelling = [as_flag(name)] if default is False else []
                option = Option(*spelling, help=text, metavar=metavar, rich_help_panel=group)
                parameter = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
                default, kind = defaults.get(name, default), Annotated[kind, option]
                parameters.append(parameter.replace(default=default, annotation=kind))
        command.__signature__ = inspect.Signature(parameters)
        return command

    return add


class GroupedCommand(TyperCommand):
    """A command whose plain help has groups. Typer shows those only in rich's tables."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for flag in self.get_params(ctx):
            title = getattr(flag, "rich_help_panel", None) or f"{flag.param_type_name.title()}s"
            groups.setdefault(title, []).extend(filter(None, [flag.get_help_record(ctx)]))
        for title, rows in groups.items():
            with formatter.section(title):
                formatter.write_dl(rows)


def request_options(given: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that were given, as fields of `Request`."""
    return request_fields({n: v for n, v in given.items() if option_name(n) and v is not None})


def own_flag(given: str) -> str:
    """Return our spelling of another program's flag, without its hyphens in front."""
    name = option_name(given)
    return name.replace("_", "-") if name else given


def pipeline_options(model: str | None, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `Pipeline`."""
    from ortdiffusion.runtime.library import adapter_folders

    folders = {f"{name}_folder": folder for name, folder in adapter_folders().items()}
    chosen = {name: given[name] for name in PIPELINE_OPTIONS}
    return {"model": _default_model() if model is None else model, **folders, **chosen}


def _default_model() -> Path | str:
    from ortdiffusion.runtime.library import DEMO, newest_export

    newest = newest_export()
    if newest:
        messages().print(f"Model: {newest.name} (the newest export)")
    else:
        messages().print(
            "No export found, so this is the demo model, which knows only a few subjects "
            "(`ortdiffusion info demo`).\nFor Stable Diffusion 1.5, run `ortdiffusion export sd15`."
        )
    return newest or DEMO
