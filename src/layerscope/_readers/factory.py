"""Builds a model from the user's own code: `net.py:Name` or `package.module:factory`."""

import functools
import importlib
import importlib.util
import inspect
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from layerscope._base.errors import LayerscopeError, describe, missing_extra
from layerscope._base.files import check_input_file
from layerscope._base.lock import model_lock
from layerscope._base.silence import print_to_stderr
from layerscope._request import Source

_FRAMEWORK_EXTRAS = {
    "torch": "torch",
    "torchvision": "torchvision",
    "timm": "timm",
    "transformers": "hf",
    "paddle": "paddle",
}


def build(source: Source, location: str, name: str) -> Source:
    """Return the source with the built model, and with its factory's inputs if it gave any."""
    is_file = location.endswith(".py")
    folder = check_input_file(location, "model").resolve().parent if is_file else Path.cwd()
    with model_lock, _add_to_import_path(folder), print_to_stderr():
        warnings.filterwarnings("ignore", "No ccache found")  # Paddle says it on every import
        factory = _find_attribute(_import_module(location), name, location)
        with _seed_generators():
            made = _call_factory(factory, source)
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


def load_object(text: str, what: str) -> Any:
    """Import what FILE.py:NAME names, such as the user's data or metric."""
    location, _, name = text.rpartition(":")
    with _add_to_import_path(check_input_file(location, what).resolve().parent):
        return _find_attribute(_import_module(location), name, location)


@contextmanager
def _add_to_import_path(folder: Path) -> Iterator[None]:
    """Let a script import from its own folder and the working folder, as `python` does."""
    added = [str(folder), str(Path.cwd())]
    sys.path[:0] = added
    try:
        yield
    finally:
        for entry in added:
            if entry in sys.path:
                sys.path.remove(entry)


@contextmanager
def _seed_generators() -> Iterator[None]:
    """Make the random weights equal in every process, so that conversions can be cached."""
    if "torch" not in sys.modules:
        yield
        return
    from layerscope._readers.pytorch.state import preserved_globals, reseed

    with preserved_globals():
        reseed()
        yield


def _import_module(location: str) -> ModuleType:
    try:
        return (
            _import_file(Path(location))
            if location.endswith(".py")
            else importlib.import_module(location)
        )
    except LayerscopeError:
        raise
    except ModuleNotFoundError as error:
        if error.name in _FRAMEWORK_EXTRAS:
            raise missing_extra(str(error.name), _FRAMEWORK_EXTRAS[str(error.name)]) from error
        raise LayerscopeError(
            f"Can't import {location}: there is no module named {error.name}. "
            "Install it, or run from the folder that holds it."
        ) from error
    except (Exception, SystemExit) as error:
        raise LayerscopeError(
            f"Importing {location} raised {describe(error)}. Fix it, or move code that should not "
            "run on import under: if __name__ == '__main__'"
        ) from error


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve()
    root, parts = path.parent, [path.stem]
    while (root / "__init__.py").is_file():  # inside a package, relative imports must work
        root, parts = root.parent, [root.name, *parts]
    if len(parts) > 1 and parts[0] not in sys.modules:
        with _add_to_import_path(root):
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


def _find_attribute(module: ModuleType, name: str, location: str) -> object:
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        choices = f"It defines: {', '.join(own[:12])}." if own else "Check the name."
        raise LayerscopeError(f"{location} has nothing called {name}. {choices}") from None


def _call_factory(factory: object, source: Source) -> object:
    arguments: Mapping[str, object] = source.arg or {}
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
