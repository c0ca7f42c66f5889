"""The expected failures. Each message names the cause and then the remedy."""

import importlib
from types import ModuleType


class LayerscopeError(Exception):
    """An expected failure, such as bad input. `exit_status` is what the command exits with."""

    exit_status = 2


class RunError(LayerscopeError):
    """A runtime or a device failed on input that was itself acceptable."""

    exit_status = 3


def install_command(extra: str) -> str:
    """Return the command that adds an extra. It names a path, as the project is on no index."""
    return f'pip install ".[{extra}]"'


def missing_extra(package: str, extra: str) -> LayerscopeError:
    return LayerscopeError(
        f"{package} is not installed. It comes with the extra layerscope[{extra}]: "
        f"in the layerscope source folder, run {install_command(extra)}"
    )


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        if error.name and module.partition(".")[0] == error.name.partition(".")[0]:
            raise missing_extra(module, extra) from error
        raise LayerscopeError(
            f"{module} is installed but fails to import ({describe(error)}). "
            f"Install it again with {install_command(extra)}"
        ) from error


def describe(error: BaseException, limit: int = 400) -> str:
    """Format any exception as one line that can be quoted in a message."""
    text = " ".join(str(error).split())
    if not isinstance(error, LayerscopeError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
        if len(text) > limit:
            text = text[: limit - 3] + "..."
    return text
