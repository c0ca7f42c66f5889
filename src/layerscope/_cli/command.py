"""Builds a command from flags, each of which is passed to the keyword of the same name."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

import layerscope
from layerscope._cli.output import FormatName, deliver

if TYPE_CHECKING:
    from layerscope._api.report import Report

REQUIRED = inspect.Parameter.empty


class Flag(NamedTuple):
    """A flag or an argument. `convert` turns what was typed into the value of `keyword`."""

    name: str
    type: object
    declaration: object
    default: object = None
    convert: Callable[[Any], object] = lambda value: value
    keyword: str | None = None


def option(name: str, type: Any, metavar: str, help: str, *spellings: str) -> Flag:
    """Declare a flag that takes a value, and is None by default."""
    return Flag(name, type | None, typer.Option(*spellings, metavar=metavar, help=help))


def switch(name: str, help: str) -> Flag:
    return Flag(name, bool, typer.Option(f"--{name.replace('_', '-')}", help=help), False)


def argument(name: str, type: object, metavar: str, help: str) -> Flag:
    return Flag(name, type, typer.Argument(metavar=metavar, help=help), REQUIRED)


def required(flag: Flag) -> Flag:
    return flag._replace(default=REQUIRED)


_DATA_FLAGS = ("data", "calibration", "classes", "tokenizer", "input", "chip")
_FORMAT = Flag("format", FormatName, typer.Option(help="The format of standard output."), "table")
_SAVE = option(
    "save",
    list[Path],
    "FILE",
    "Also write the report: .json, .csv, .md, .html, .trace.json (Perfetto) or .graph.json "
    "(Model Explorer).",
)


def report_command(
    work: str | Callable[..., "Report"], help: str, *flags: Flag, reads: Sequence[str] = ()
) -> Callable[..., None]:
    """Return a command that calls `work`, or the public function of that name, and prints it.

    `reads` names the arguments whose files `--save` must not overwrite.
    """

    def command(format: FormatName, save: list[Path] | None, **typed: Any) -> None:
        keywords = {flag.keyword or flag.name: flag.convert(typed[flag.name]) for flag in flags}
        named = (typed[name] for name in (*reads, *_DATA_FLAGS) if typed.get(name))
        inputs = [file for value in named for file in (value if type(value) is list else [value])]

        def run() -> "Report":
            return (getattr(layerscope, work) if isinstance(work, str) else work)(**keywords)

        deliver(run, format, save, inputs)

    command.__doc__ = help
    command.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(
                flag.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=flag.default,
                annotation=Annotated[flag.type, flag.declaration],
            )
            for flag in (*flags, _FORMAT, _SAVE)
        ]
    )
    command.__annotations__ = {}
    return command
