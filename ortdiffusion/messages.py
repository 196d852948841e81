"""Messages that name options by placeholder, so that each front end can word them in its terms."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

# Takes an option's name, and its value as Python writes it, or None. Returns what to show.
OptionStyle: TypeAlias = Callable[[str, str | None], str]

WARNINGS_LOGGER = "ortdiffusion.warnings"
_MAX_WARNINGS = 50
# Unicode reserves these two for a program's own use, and `repr` escapes them in a user's text.
_PLACEHOLDER = re.compile("\ufdd0([a-z_0-9]+)(?:=([^\ufdd0\ufdd1]*))?\ufdd1")
_collectors: ContextVar[tuple[list["Message"], ...]] = ContextVar("collectors", default=())
current_field: ContextVar[str | None] = ContextVar("current_field", default=None)


def option(name: str, value: str | float | bool | None = None) -> str:
    """Return the placeholder that stands for an option in a message, with a value if given."""
    if value is None:
        return f"\ufdd0{name}\ufdd1"
    if isinstance(value, str):
        return f'\ufdd0{name}="{value}"\ufdd1'
    return f"\ufdd0{name}={format(value, 'g' if isinstance(value, float) else '')}\ufdd1"


def as_keyword(name: str, value: str | None = None) -> str:
    """Return an option as a Python caller writes it, such as `hires=2`."""
    return f"`{name}`" if value is None else f"`{name}={value}`"


def as_flag(name: str, value: str | None = None) -> str:
    """Return an option as it is typed on the command line, such as --hires 2."""
    flag = f"--{'no-' if value == 'False' else ''}{name.replace('_', '-')}"
    return flag if value in (None, "True", "False") else flag + " " + str(value).strip('"')


def worded(template: str, style: OptionStyle) -> str:
    """Return the template with each placeholder replaced by the option in that style."""
    return _PLACEHOLDER.sub(lambda match: style(match[1], match[2]), template)


@dataclass(frozen=True)
class Message:
    """A warning. `field` names the option that it is about, if there is one."""

    template: str
    field: str | None = None

    @property
    def message(self) -> str:
        """The text, with options named as Python's keywords."""
        return worded(self.template, as_keyword)

    def __str__(self) -> str:
        return self.message

    def __repr__(self) -> str:
        return f"Message(field={self.field!r}, message={self.message!r})"


def warn(template: str, field: str | None = None) -> None:
    """Log a warning about what a caller asked for, and add it to that caller's list.

    A warning about the machine is no caller's. Give its `Message` to the module's own logger.
    """
    warning = Message(template, field or current_field.get())
    for warnings in _collectors.get():
        if warning not in warnings and len(warnings) < _MAX_WARNINGS:
            warnings.append(warning)
    logging.getLogger(WARNINGS_LOGGER).warning(warning)


@contextmanager
def collecting(warnings: list[Message]) -> Iterator[None]:
    """Add to `warnings` each distinct warning from this context, and from the jobs it starts."""
    token = _collectors.set((*_collectors.get(), warnings))
    try:
        yield
    finally:
        _collectors.reset(token)
