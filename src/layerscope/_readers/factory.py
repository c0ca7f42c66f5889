"""Builds a model from the user's own code: `net.py:Name` or `package.module:factory`."""

import functools
import importlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from layerscope._base.errors import LayerscopeError, describe, missing_extra
from layerscope._base.files import check_input_file
from layerscope._request import Source

_FRAMEWORK_EXTRAS = {
    "torch": "torch",
    "torchvision": "torchvision",
    "timm": "timm",
    "transformers": "hf",
    "paddle": "paddle",
}


def build(source: Source, place: str, name: str) -> Source:
    """The source with the built model in it, and with the call that its factory gave, if any."""
    is_file = place.endswith(".py")
    folder = check_input_file(place, "model").resolve().parent if is_file else Path.cwd()
    with _on_path(folder), redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache found")  # Paddle says it on every import
        factory = _attribute(_import(place), name, place)
        with _seeded():
            made = _call(factory, source)
    if not isinstance(made, tuple):
        return replace(source, model=made, arg=None)
    keywords = made[2] if len(made) == 3 and made[2] is not None else {}
    if not (
        len(made) in (2, 3) and isinstance(made[1], tuple | list) and isinstance(keywords, Mapping)
    ):
        raise LayerscopeError(
            f"{source.model} returned a tuple that is not (model, args, kwargs). "
            "Return the model alone, or with a tuple of arguments and a dict of keywords."
        )
    if source.inputs or source.args is not None:
        return replace(source, model=made[0], arg=None)
    kwargs = {**keywords, **(source.kwargs or {})}
    return replace(source, model=made[0], arg=None, args=made[1], kwargs=kwargs)


@contextmanager
def _on_path(folder: Path) -> Iterator[None]:
    """A script finds its neighbours, and packages in the working folder, as under `python`."""
    added = [str(folder), str(Path.cwd())]
    sys.path[:0] = added
    try:
        yield
    finally:
        for entry in added:
            if entry in sys.path:
                sys.path.remove(entry)


@contextmanager
def _seeded() -> Iterator[None]:
    """The same random weights in every process, so that conversions can be cached and compared."""
    if "torch" not in sys.modules:
        yield
        return
    from layerscope._readers.pytorch.state import preserved_globals, reseed

    with preserved_globals():
        reseed()
        yield


def _import(place: str) -> ModuleType:
    try:
        return (
            _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        )
    except LayerscopeError:
        raise
    except ModuleNotFoundError as error:
        if error.name in _FRAMEWORK_EXTRAS:
            raise missing_extra(str(error.name), _FRAMEWORK_EXTRAS[str(error.name)]) from error
        raise LayerscopeError(
            f"Can't import {place}: there is no module named {error.name}. "
            "Install it, or run from the folder that holds it."
        ) from error
    except (Exception, SystemExit) as error:
        raise LayerscopeError(
            f"Importing {place} raised {describe(error)}. Mend it, or move code that should not "
            "run on import under: if __name__ == '__main__'"
        ) from error


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():  # inside a package, relative imports must work
        root, parts = root.parent, [root.name, *parts]
    if len(parts) > 1 and parts[0] not in sys.modules:
        with _on_path(root):
            importlib.import_module(".".join(parts[:-1]))
    name = ".".join(parts)
    taken = sys.modules.get(name)
    if name in sys.stdlib_module_names or (taken and getattr(taken, "__file__", "") != str(path)):
        name += "_model"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _attribute(module: ModuleType, name: str, place: str) -> Any:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        choices = f"It defines: {', '.join(own[:12])}." if own else "Check the name."
        raise LayerscopeError(f"{place} has nothing called {name}. {choices}") from None


def _call(factory: Any, source: Source) -> Any:
    arguments: Mapping[str, Any] = source.arg or {}
    if not callable(factory) or (hasattr(factory, "forward") and not inspect.isclass(factory)):
        if arguments:
            raise LayerscopeError(f"{source.model} is already built, so leave out --arg.")
        return factory
    try:
        return factory(**arguments)
    except LayerscopeError:
        raise
    except (Exception, SystemExit) as error:
        raise LayerscopeError(
            f"Building {source.model} raised {describe(error)}. "
            "Give its constructor's arguments with --arg KEY=VALUE."
        ) from error
