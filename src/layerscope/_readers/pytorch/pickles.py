"""Opens files from torch.save: whole models, and checkpoints to load into a model."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch
from torch import nn

from layerscope._base.errors import LayerscopeError, describe, require
from layerscope._base.files import PathLike, check_input_file
from layerscope._readers.formats import BARE_WEIGHTS
from layerscope._readers.pytorch.zoos import is_ultralytics
from layerscope._worker.adapters.torch import deep_copy

StateDict = Mapping[str, torch.Tensor]

TRUST = "If you trust where it came from, pass --trust (trust=True in Python)."
# fmt: off
_USUAL_KEYS = (
    "state_dict", "model_state_dict", "model", "module", "net", "network", "weights", "params",
)
# fmt: on


def _unpickle(path: Path, *, trust: bool) -> object:
    try:
        with torch.serialization.safe_globals(_harmless_classes()):
            return torch.load(path, map_location="cpu", weights_only=not trust)
    except (ModuleNotFoundError, AttributeError) as error:
        raise LayerscopeError(
            f"{path} needs the code that defined its classes ({describe(error, 200)}). Put that "
            "code on PYTHONPATH, or name the model as net.py:Name and save its state_dict."
        ) from error
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error) and not trust:
            raise LayerscopeError(
                f"{path} holds pickled Python objects, and loading them can run any code. {TRUST}"
            ) from error
        raise LayerscopeError(
            f"{path} is not a whole file from torch.save ({type(error).__name__}). "
            "Save or download it again."
        ) from error


def _harmless_classes() -> list[type]:
    """Allow argparse's Namespace, which training scripts often save beside the weights."""
    from argparse import Namespace

    return [] if Namespace in torch.serialization.get_safe_globals() else [Namespace]


def open_pickle(path: Path, *, trust: bool) -> nn.Module:
    content = _unpickle(path, trust=trust)
    candidates = [content]
    if isinstance(content, Mapping):
        candidates = [content.get("model"), *content.values()]
    for candidate in candidates:
        if isinstance(candidate, nn.Module):
            # ultralytics stores float16 weights, and runs them in float32.
            return candidate.float() if is_ultralytics(candidate) else candidate
    if any(_find_state_dicts(content)):
        raise LayerscopeError(f"{path} {BARE_WEIGHTS.format(path=path)}")
    raise LayerscopeError(
        f"{path} holds a {type(content).__name__}, not a model. Name the model as net.py:Name."
    )


def _find_state_dicts(content: object, depth: int = 0) -> Iterator[StateDict]:
    """Yield every mapping in a checkpoint that could be the weights, the likeliest first."""
    if isinstance(content, nn.Module):
        yield content.state_dict()
    elif isinstance(content, Mapping) and depth < 4:
        keys = [key for key in _USUAL_KEYS if key in content]
        for key in keys + [key for key in content if key not in keys and isinstance(key, str)]:
            yield from _find_state_dicts(content[key], depth + 1)
        if any(isinstance(k, str) and isinstance(v, torch.Tensor) for k, v in content.items()):
            yield content


def _read_checkpoint(path: Path, trust: bool) -> object:
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if not is_safetensors:
        return _unpickle(path, trust=trust)
    try:
        return require("safetensors.torch", "torch").load_file(path)
    except LayerscopeError:
        raise
    except Exception as error:
        raise LayerscopeError(
            f"{path} is not a whole safetensors file ({describe(error, 120)}). "
            "Save or download it again."
        ) from error


def private_copy(module: nn.Module) -> nn.Module:
    try:
        return deep_copy(module)
    except Exception as error:
        raise LayerscopeError(
            f"The checkpoint goes into a copy of the model, and copying it raised "
            f"{describe(error, 200)}. Load the weights yourself and leave out the checkpoint."
        ) from error


def load_checkpoint(
    module: nn.Module, checkpoint: PathLike, trust: bool, convert: Callable[..., nn.Module] | None
) -> nn.Module:
    """Load the weights into the module. If they don't fit, return what `convert` makes."""
    path = check_input_file(checkpoint, "checkpoint")
    wanted = module.state_dict(keep_vars=True)
    found = [
        _rename_keys(state, wanted) for state in _find_state_dicts(_read_checkpoint(path, trust))
    ]
    if not found:
        raise LayerscopeError(f"{path} holds no weights. Give a state_dict or a safetensors file.")
    state = max(found, key=lambda candidate: len(candidate.keys() & wanted.keys()))
    on_meta = any(tensor.is_meta for tensor in module.parameters())
    if problems := _describe_mismatches(state, wanted):
        if convert and (converted := convert(module, state)) is not None:
            return converted
        raise LayerscopeError(
            f"The checkpoint {path} doesn't fit the model: {'; '.join(problems)}. "
            "Check the model's name and its --arg values."
        )
    try:
        module.load_state_dict(state, strict=False, assign=on_meta)
    except (RuntimeError, KeyError) as error:
        raise LayerscopeError(
            f"The checkpoint {path} doesn't fit the model ({describe(error)}). "
            "Check the model's name and its --arg values."
        ) from error
    return module


def _rename_keys(state: StateDict, wanted: StateDict) -> StateDict:
    """Rename the keys to the model's, whichever side has a prefix such as `module.`."""
    own = {_strip_wrapper_names(name): name for name in wanted}
    bare = {_strip_wrapper_names(str(key)): value for key, value in state.items()}
    first = "." + next(iter(own), "")
    prefixes = ["", *{key.partition(".")[0] + "." for key in bare}]
    prefixes += [key.removesuffix(first) + "." for key in bare if key.endswith(first)]
    prefix = max(prefixes, key=lambda p: sum(p + name in bare for name in own))
    renamed = {own.get(key.removeprefix(prefix), key): value for key, value in bare.items()}
    return state if renamed.keys() == state.keys() else renamed  # it has version data attached


def _strip_wrapper_names(name: str) -> str:
    return name.replace("_orig_mod.", "").removeprefix("module.")


def _describe_mismatches(state: StateDict, wanted: StateDict) -> list[str]:
    given = {id(wanted[name]) for name in wanted if name in state}  # tied weights are saved once
    missing = [
        name
        for name, tensor in wanted.items()
        if id(tensor) not in given and not name.endswith("num_batches_tracked")
    ]
    extra = [name for name in state if name not in wanted and not name.endswith("position_ids")]
    resized = [
        f"{name} is {tuple(state[name].shape)} and not {tuple(tensor.shape)}"
        for name, tensor in wanted.items()
        if isinstance(tensor, torch.Tensor)
        and isinstance(state.get(name), torch.Tensor)
        and not nn.parameter.is_lazy(tensor)
        and state[name].shape != tensor.shape
        and tensor.numel()
    ]
    groups = {"missing": missing, "unexpected": extra, "of another shape": resized}
    return [
        f"{len(names)} {what} ({', '.join(names[:2])}{', ...' if names[2:] else ''})"
        for what, names in groups.items()
        if names
    ]
