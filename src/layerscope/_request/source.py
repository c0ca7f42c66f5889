"""A model as the user named it, and as it is once loaded."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from layerscope._base.errors import LayerscopeError
from layerscope._base.files import PathLike
from layerscope._request.inputs import Array, InputSpec, parse_inputs
from layerscope._request.preprocess import parse_preprocess

USUAL_INPUTS = "Took the model's usual inputs"
"""The start of the note that is added when no input was given."""


class ModelOptions(TypedDict, total=False):
    """The keywords that every function taking a model accepts."""

    args: Sequence[object] | None
    kwargs: Mapping[str, object] | None
    arg: Mapping[str, object] | Sequence[str] | None
    checkpoint: PathLike | None
    pretrained: bool
    class_: str | None
    trust: bool
    preprocess: str | None
    tokenizer: PathLike | None


@dataclass(frozen=True)
class Source:
    """A model as the user gave it: an object, a path or a MODEL string, with its options.

    `args` and `kwargs` go to its forward in place of `inputs`; `arg` goes to its constructor.
    `batch` replaces the first dimension of every input, whether given or known to the model.
    `size` is the side or length that `inputs` were given by --size.
    `preprocess` and `tokenizer` turn images and text into inputs. `sample` has values from the
    user's data for the call of a PyTorch module; an empty one says that they will follow.
    """

    model: Any
    inputs: tuple[InputSpec, ...] = ()
    args: Sequence[object] | None = None
    kwargs: Mapping[str, object] | None = None
    arg: Mapping[str, object] | None = None
    checkpoint: PathLike | None = None
    pretrained: bool = False
    class_: str | None = None
    trust: bool = False
    batch: int | None = None
    size: int | None = None
    preprocess: str | None = None
    tokenizer: PathLike | None = None
    sample: Mapping[str, Array] | None = None

    @classmethod
    def of(cls, model: object, inputs: object, options: ModelOptions) -> "Source":
        if unknown := options.keys() - ModelOptions.__optional_keys__:
            hint = ". Use the report's save()" if unknown & {"save", "format"} else ""
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}{hint}")
        fields: dict[str, Any] = {
            **options,
            "arg": _parse_constructor_arguments(options.get("arg")),
        }
        source = cls(model, parse_inputs(inputs), **fields)
        if source.preprocess is not None:
            parse_preprocess(source.preprocess)
        if source.inputs and source.args is not None:
            raise LayerscopeError("Give the inputs either as shapes or as args=, not as both.")
        if source.args is not None and not isinstance(source.args, tuple | list):
            raise LayerscopeError(
                "args= takes a tuple of the model's arguments, such as args=(x,)."
            )
        return source


@dataclass(frozen=True)
class Loaded:
    """A model that is ready to be read or run.

    `format` is a key of `_readers.formats.FORMATS`. A model that lives in memory has its `module`
    and the `args` and `kwargs` of one call; a model read from disk has its `path`. TorchScript and
    `.pt2` files have both.
    """

    name: str
    format: str
    source: Source
    path: Path | None = None
    module: Any = None
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    random_weights: bool = False
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # of the export that made this file
    to_run: bool = False  # if so, an ONNX model is counted on the branches that its feeds take
    observed_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # by a profiler


def _parse_constructor_arguments(arg: object) -> Mapping[str, object] | None:
    if arg is None or isinstance(arg, Mapping):
        return arg
    texts = arg if isinstance(arg, list | tuple) else [arg]
    return dict(_parse_constructor_argument(str(text)) for text in texts)


def _parse_constructor_argument(text: str) -> tuple[str, object]:
    """Read the value as JSON or as a Python literal. Anything else stays a string."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise LayerscopeError(f"Can't read --arg {text}. Write it like --arg num_classes=10.")
    for parse in (json.loads, ast.literal_eval):
        try:
            return key.strip(), parse(value)
        except (ValueError, SyntaxError, RecursionError):
            continue
    return key.strip(), value
