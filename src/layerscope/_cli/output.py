"""Runs a command's work with progress shown, then prints, saves and sets the exit status."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from layerscope import _render
from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike, check_output_file, protect_inputs
from layerscope._cli.console import enable_color, is_one_screen
from layerscope._cli.progress import progress_shown
from layerscope._records import ReportData
from layerscope._render.blocks import Message
from layerscope._render.sections.messages import messages
from layerscope._render.terminal import Terminal

if TYPE_CHECKING:
    from layerscope._api.report import Report


class FormatName(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    markdown = "markdown"


def deliver(
    work: Callable[[], "Report"],
    format: FormatName,
    save: Sequence[Path] | None,
    reads: Sequence[PathLike] = (),
) -> NoReturn:
    """Do the work, save and print its report, and exit. `reads` are never overwritten."""
    protect_inputs(save or (), [file for name in reads for file in _files_named(name)], "--save")
    for path in save or ():  # a bad name is refused before the work, not after it
        _render.format_of(check_output_file(path))
    with progress_shown(), _stdout_to_stderr():
        report = work()
    try:
        for path in save or ():
            report.save(path)
    finally:
        _print(report, format)
    raise typer.Exit(exit_status(report))


def _files_named(name: PathLike) -> list[PathLike]:
    """List what a name may mean: a file, a Hugging Face folder or a Paddle model's prefix."""
    prefix = os.path.isfile(os.path.expanduser(f"{name}.pdiparams"))
    return [name, f"{name}/config.json", f"{name}/tokenizer.json", *[f"{name}.json"] * prefix]


def exit_status(report: ReportData) -> int:
    if any(run.error for run in report.runs) or any(model.error for model in report.models):
        return 3
    return 0 if all(check.passed for check in report.checks) else 1


def _print(report: ReportData, format: FormatName) -> None:
    color = enable_color()
    try:
        print(_render.render(report, format, color=color), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):  # the reader has seen enough, as with `| head`
            return
        raise LayerscopeError(
            f"Can't write to standard output: {error.strerror}. Send it somewhere else."
        ) from error
    if format != FormatName.table or not is_one_screen():  # else they are there already
        failed = [check for check in report.checks if not check.passed]
        alerts = [message for message in messages(report) if message.level != "note"]
        alerts += [Message(f"Failed: {check.subject}: {check.message}") for check in failed]
        if alerts:
            print(Terminal(None).draw(alerts), file=sys.stderr)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Whatever a model or a native library prints must not end up inside our JSON or CSV."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
