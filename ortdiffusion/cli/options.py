"""The flags that several commands have in common, and the groups that `--help` shows them in."""

from collections.abc import Callable, Collection, Iterable, Iterator
from inspect import Parameter, Signature, signature
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from ortdiffusion.cli.display import messages
from ortdiffusion.messages import as_flag, worded
from ortdiffusion.options import GROUPS, OPTIONS, PIPELINE_OPTIONS, option_name, request_fields

Model = Annotated[
    str | None,
    Option("--model", "-m", help="A name, folder, hub id or 'demo'. Default: the newest export."),
]


def flag(
    name: str, kind: Any, help: str, *, default: Any, metavar: str | None, group: str
) -> Parameter:
    """Return a command's parameter for one flag."""
    spelling = [as_flag(name)] if default is False else []  # such a flag needs no --no- form
    option = Option(*spelling, help=worded(help, as_flag), metavar=metavar, rich_help_panel=group)
    annotation = Annotated[kind, option]
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def shared_flags(names: Collection[str] = OPTIONS, **defaults: Any) -> Iterator[Parameter]:
    """Yield the flags for these rows of the table of options."""
    defaults = {"provider": "auto", "kernels": True} | defaults
    for group, rows in GROUPS.items():
        for name, row in rows.items():
            if name in names:
                kind = GenericAlias(list, row.kind) if row.is_list else row.kind
                default = defaults.get(name)
                yield flag(name, kind, row.help, default=default, metavar=row.metavar, group=group)


def with_flags(flags: Iterable[Parameter]) -> Callable[[Any], Callable[..., None]]:
    """Return a decorator that gives a command these flags. They arrive in its `**given`."""

    def add(command: Any) -> Any:
        *own, _ = signature(command).parameters.values()
        command.__signature__ = Signature([*own, *flags])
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
