"""Helpers with which `status` and `trace` print tables, durations and other programs' text."""

from enum import StrEnum
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"


Output = Annotated[Format, typer.Option("--output", "-o", help="The output format.")]

_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}


def open_console() -> Console:
    """Returns a console that does not wrap rows when the output is a pipe."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def plain(text: object, style: str = "") -> Text:
    """Escapes text from other programs, so that it is read as neither markup nor control codes."""
    return Text(str(text).translate(_ESCAPES), style)


def table(*headings: str) -> Table:
    """Makes a table like kubectl's. Long cells wrap instead of being cut, so names can be copied."""
    made = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        made.add_column(heading, overflow="fold")
    return made


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 10 else 1}f} s"
    return f"{seconds / 60:.1f} min"
