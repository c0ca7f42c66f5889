"""Loads a .pdparams file, which is a pickle, without running any code that it may hold."""

import copy
import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import paddle

from layerscope._base.errors import LayerscopeError, describe
from layerscope._base.files import PathLike, check_input_file
from layerscope._request import Array

_SAFE_GLOBALS = {
    ("builtins", "tuple"),
    ("__builtin__", "tuple"),
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy.core.multiarray", "scalar"),
    ("numpy.core.numeric", "_frombuffer"),
}


class _NeedsTrustError(pickle.UnpicklingError):
    pass


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if (module.replace("._core", ".core"), name) not in _SAFE_GLOBALS:
            raise _NeedsTrustError(f"{module}.{name}")
        return super().find_class(module, name)


def with_checkpoint(layer: paddle.nn.Layer, file: PathLike, trust: bool) -> paddle.nn.Layer:
    """A copy of the layer with the file's weights. The file must hold all of them."""
    path = check_input_file(file, "checkpoint")
    wanted = layer.state_dict()
    found = _find_state_dict(_unpickle(path, trust), wanted)
    if missing := [name for name in wanted if name not in found]:
        raise LayerscopeError(
            f"The checkpoint {path} lacks {len(missing)} of the model's {len(wanted)} tensors, "
            f"such as {missing[0]}. Give the weights of this model, or check its --arg values."
        )
    for name, tensor in wanted.items():
        if tuple(found[name].shape) != tuple(tensor.shape):
            raise LayerscopeError(
                f"{name} has the shape {tuple(found[name].shape)} in {path} but "
                f"{tuple(tensor.shape)} in the model. Build the model to match, with --arg."
            )
    layer = copy.deepcopy(layer)
    for name, tensor in layer.state_dict().items():
        tensor.set_value(paddle.to_tensor(found[name]).astype(tensor.dtype))
    return layer


def _unpickle(path: Path, trust: bool) -> object:
    try:
        if trust:
            return paddle.load(str(path), return_numpy=True)
        with path.open("rb") as file:
            return _ArraysOnly(file, encoding="latin1").load()
    except _NeedsTrustError as error:
        raise LayerscopeError(
            f"The checkpoint {path} holds more than arrays ({error}), and loading it could run "
            "any code. Add --trust if you know where it is from."
        ) from None
    except Exception as error:
        raise LayerscopeError(
            f"The checkpoint {path} is not a whole .pdparams file ({describe(error, 120)}). "
            "Write it with paddle.save(layer.state_dict(), path)."
        ) from error


def _find_state_dict(content: object, wanted: Mapping[str, object]) -> dict[str, Array]:
    """The state_dict that fits best: the content itself, or one inside it."""
    if not isinstance(content, Mapping):
        return {}
    # paddle.save writes a tensor as (name, array) where it is nested.
    values = {k: v[-1] if isinstance(v, tuple) and v else v for k, v in content.items()}
    own = {key: value for key, value in values.items() if isinstance(value, np.ndarray)}
    inner = [
        _find_state_dict(value, wanted) for value in content.values() if isinstance(value, Mapping)
    ]
    return max([own, *inner], key=lambda arrays: len(arrays.keys() & wanted.keys()))
