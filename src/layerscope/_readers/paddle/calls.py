"""From the inputs that the user described to the arguments of one call of a layer."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import paddle

from layerscope._base.errors import LayerscopeError
from layerscope._request import InputSpec, make_array
from layerscope._worker.nesting import flatten

Call = tuple[tuple[object, ...], dict[str, object]]


def dtype_name(dtype: object) -> str:
    name = str(dtype).rpartition(".")[2].lower()
    return "float8" if name.startswith("float8") else name


def tensors_in(value: object) -> list[paddle.Tensor]:
    return flatten(value, lambda item: isinstance(item, paddle.Tensor))


def parameter_names(layer: paddle.nn.Layer) -> tuple[list[str], bool]:
    """The names that forward takes, and whether it takes any other too."""
    forward = getattr(layer.forward, "dygraph_function", layer.forward)
    try:
        parameters = list(inspect.signature(forward).parameters.values())
    except (TypeError, ValueError):
        return [], True
    named = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [n for n in named if n != "self"], any(p.kind == p.VAR_KEYWORD for p in parameters)


def named_inputs(layer: paddle.nn.Layer, call: Call) -> list[tuple[str, paddle.Tensor]]:
    """The tensors of a call in its order, under the names of forward's parameters."""
    names, (args, kwargs) = parameter_names(layer)[0], call
    given = {names[n] if n < len(names) else f"input_{n}": arg for n, arg in enumerate(args)}
    return [
        pair for name, value in {**given, **kwargs}.items() for pair in _name_tensors(name, value)
    ]


def _name_tensors(name: str, value: object) -> list[tuple[str, paddle.Tensor]]:
    if isinstance(value, dict):
        return [
            pair for key, item in value.items() for pair in _name_tensors(f"{name}.{key}", item)
        ]
    tensors = enumerate(tensors_in(value))
    return [(name if tensor is value else f"{name}.{index}", tensor) for index, tensor in tensors]


def from_specs(
    layer: paddle.nn.Layer, specs: Sequence[InputSpec], dtype: str | None = None
) -> Call:
    """Build the call. Named inputs go by keyword, and `dtype` is for inputs that have none.

    A forward with one parameter and inputs of other names, as detectors have, gets a dict.
    """
    floats = (dtype_name(p.dtype) for p in layer.parameters() if p.is_floating_point())
    usual = next(floats, "float32")
    values = [
        (s.name, _make_tensor(s, seed, dtype or usual, usual)) for seed, s in enumerate(specs)
    ]
    args = tuple(value for name, value in values if not name)
    kwargs = {name: value for name, value in values if name}
    names, is_open = parameter_names(layer)
    if is_open or not (unknown := kwargs.keys() - set(names)):
        return args, kwargs
    if len(names) == 1 and not args and (len(kwargs) > 1 or names[0] in ("inputs", "data")):
        return (kwargs,), {}
    raise LayerscopeError(
        f"The model has no input called {min(unknown)}. Its forward takes "
        f"{', '.join(names) or 'no named input'}: use these names, or none."
    )


def _make_tensor(spec: InputSpec, seed: int, dtype: str, usual_float: str) -> object:
    if spec.items:
        return [_make_tensor(item, seed, dtype, usual_float) for item in spec.items]
    if isinstance(spec.data, paddle.Tensor):
        return spec.data
    wanted = spec.dtype or dtype
    array = make_array(replace(spec, dtype=wanted), seed=seed)
    if spec.data is not None and array.dtype.kind == "f":
        wanted = usual_float  # numpy makes 64-bit floats by default, which is rarely meant
    try:
        return paddle.to_tensor(array).astype(wanted)
    except (TypeError, ValueError, RuntimeError, NotImplementedError) as error:
        raise LayerscopeError(f"Paddle has no {wanted} inputs. Give another data type.") from error


def with_batch(call: Call, batch: int) -> Call:
    """Repeat or cut each tensor along its first dimension."""

    def resize(tensor: paddle.Tensor) -> paddle.Tensor:
        if not tensor.shape or tensor.shape[0] in (0, batch):
            return tensor
        return tensor[paddle.arange(batch) % tensor.shape[0]]

    resized: Call = map_tensors(resize, call)
    return resized


def map_tensors(change: Callable[[paddle.Tensor], object], value: Any) -> Any:
    """`value` with each tensor in its lists, tuples and dicts changed."""
    if isinstance(value, paddle.Tensor):
        return change(value)
    if type(value) is dict:
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map_tensors(change, item) for item in value)
    return value
