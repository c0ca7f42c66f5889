"""The entry point: finds the command, and turns failures into a message and an exit status."""

import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

from layerscope import __version__
from layerscope._base.errors import LayerscopeError, describe
from layerscope._cli.console import expand_patterns, prepare_streams

COMMANDS = (
    "summary",
    "profile",
    "bench",
    "explain",
    "optimize",
    "compare",
    "export",
    "sweep",
    "characterize",
    "show",
    "doctor",
    "build-runner",
    "demo",
)
INTERRUPTED = 130


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"layerscope {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show tracebacks. May stand anywhere.")
    ] = False,
) -> None:
    """What each layer of a network costs, where the time goes, and what to change.

    MODEL is x.onnx, x.pt2, a TorchScript file, net.py:Name, package.module:factory,
    torchvision:resnet18, timm:NAME, hf:NAME, a folder with a config.json, a Paddle inference
    model or a runtime's own file. To see it all at work, run: layerscope demo
    """


def build_app(commands: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in commands:
        module = importlib.import_module(f"layerscope._cli.{name.replace('-', '_')}")
        summary = module.command.__doc__.splitlines()[0]
        app.command(name, short_help=summary)(module.command)
    return app


def main() -> None:
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    if sys.platform == "win32":
        arguments = expand_patterns(arguments)
    prepare_streams()
    for name in ("SIGTERM", "SIGHUP", "SIGBREAK"):  # no system has all three
        if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _terminate)
    try:
        wanted = [name for name in COMMANDS if [name] == arguments[:1]]
        build_app(wanted or COMMANDS)(arguments, prog_name="layerscope")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception as error:
        if "--debug" in sys.argv:
            traceback.print_exc()
        _fail(error)
    finally:
        _close_output()


def _close_output() -> None:
    """Send all further output to standard error. C libraries flush their prints only at exit."""
    with suppress(OSError):
        sys.stdout.flush()
        os.dup2(2, 1)


def _terminate(number: int, frame: object) -> NoReturn:
    """Unwind as Ctrl-C does, so that child processes end and partial files go."""
    signal.signal(number, signal.SIG_IGN)  # a second one must not interrupt the clean-up
    raise KeyboardInterrupt


def _fail(error: Exception) -> NoReturn:
    from layerscope._render.blocks import printable

    if isinstance(error, LayerscopeError):
        message, status = str(error), error.exit_status
    else:
        message = f"unexpected {describe(error)}. Run it again with --debug to see where."
        status = 3
    print("Error:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)
    sys.exit(status)
