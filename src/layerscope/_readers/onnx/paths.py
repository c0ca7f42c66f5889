"""The layer that each node belongs to: the user's module where the exporter kept that."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from layerscope._onnx.nodes import Node
from layerscope._readers.modules import MAX_LEVELS, nested_modules
from layerscope._readers.onnx.values import ACTIVE, Step, Value
from layerscope._records import Module

_SCOPES, _CLASSES = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.class_hierarchy"
_QUOTED = re.compile(r"'([^']*)'")
_ONE_OPERATOR = re.compile(r"torch\.nn\.modules\.(conv|linear|pooling|activation(?!\.Multi))\.")
_INPUT_QUANTISER = "DynamicQuantizeLinear"  # named after the layer before the one that it serves
_LATER_CALL = re.compile(r"(.+)_([1-9]\d*)")
_WEIGHT_NAME = re.compile(r"([^/:]+)\.(?:weight|bias)(?:_quantized|_bias)?")

Calls = dict[str, dict[str, list[Step]]]
"""For a path, the steps of each call of it, where the calls can be told apart."""
Origins = Mapping[Value, Value]
"""For a weight and whatever is prepared from it alone, the weight."""


def find_paths(
    steps: Sequence[Step], names: Mapping[Step, str], weights: Collection[Value]
) -> tuple[dict[Step, str], tuple[Module, ...]]:
    classes: dict[str, str] = {}
    calls: Calls = defaultdict(dict)
    paths = _dynamo_paths(steps, classes, calls) or _legacy_paths(steps, weights, calls)
    if paths:
        _infer_missing_paths(steps, paths)
    modules = {path: Module(path, name) for path, name in classes.items()}
    taken = set(paths.values())
    parents = {path.rpartition(".")[0] for path in taken}
    for path, made in calls.items():
        if len(made) > 1 and path not in parents:
            modules[path] = _repeated_module(path, classes.get(path, ""), list(made.values()))
    for step in steps:
        if step not in paths:
            paths[step] = name = names[step]
            if name not in taken and ("." in name or "/" in name):
                modules.update((module.path, module) for module in nested_modules(name, modules))
    return paths, tuple(modules.values())


def _repeated_module(path: str, type_name: str, calls: Sequence[Sequence[Step]]) -> Module:
    """Describe a module that is called several times, with the shapes of its first call."""
    made = [value for step in calls[0] for value in step.outputs if value]
    read = dict.fromkeys(value for step in calls[0] for value in step.inputs if value)
    inputs = tuple(value.shape for value in read if value.level == ACTIVE and value not in made)
    outputs = tuple(value.shape for value in made if value not in read)
    return Module(path, type_name, None, len(calls), inputs, outputs)


def _infer_missing_paths(steps: Sequence[Step], paths: dict[Step, str]) -> None:
    """Find a layer for nodes that a later tool added or renamed, and for a subgraph's nodes."""
    of_nodes = {step.node: path for step, path in paths.items()}
    readers: dict[Value, str] = {}
    for step in reversed(steps):
        if step not in paths:
            serves = step.node.op == _INPUT_QUANTISER
            prepared = [v for v in step.outputs if v and (serves or v.level != ACTIVE)]
            found = [readers[value] for value in prepared if value in readers]
            found += [of_nodes[node] for node in reversed(step.callers) if node in of_nodes]
            found += [] if "Normalization" in step.node.op else _weight_owners(step)[:1]
            if found:
                paths[step] = found[0]
        if step in paths:
            readers.update((value, paths[step]) for value in step.inputs if value)


def _weight_owners(step: Step) -> list[str]:
    fixed = [value.name for value in step.inputs if value and value.level != ACTIVE]
    return [match[1] for match in map(_WEIGHT_NAME.fullmatch, fixed) if match]


def _metadata(node: Node) -> tuple[list[str], list[str]] | None:
    """The modules around a node and their classes, with torch's operator last in both."""
    if not node.proto.metadata_props:
        return None
    entries = {entry.key: entry.value for entry in node.proto.metadata_props}
    scopes, classes = (_QUOTED.findall(entries.get(key, "")) for key in (_SCOPES, _CLASSES))
    if len(scopes) < 2 or len(scopes) != len(classes):
        return None
    return [scope.partition("@")[0] for scope in scopes], classes


def _dynamo_paths(steps: Sequence[Step], classes: dict[str, str], calls: Calls) -> dict[Step, str]:
    """Read the module paths that torch's default exporter writes into each node's metadata."""
    paths: dict[Step, str] = {}
    folded: dict[str, str] = {}
    for step in steps:
        nodes = (step.node, *reversed(step.callers))
        if (found := next(filter(None, map(_metadata, nodes)), None)) is None:
            continue
        scopes, types = found
        around = dict(zip(scopes[:-1], types, strict=False))
        paths[step] = path = scopes[-2]
        if "batch_norm" in types[-1] and step.node.op in ("Conv", "ConvTranspose", "Gemm"):
            paths[step] = _before_batch_norm(step, path, folded)
            if paths[step] != path:
                around.pop(path)
                around[paths[step]] = _folded_class(step)
        if _ONE_OPERATOR.match(types[-2]):
            calls[paths[step]].setdefault(scopes[-1], []).append(step)
        for scope, qualified in around.items():
            classes.setdefault(scope, qualified.rpartition(".")[2])
    return paths


def _before_batch_norm(step: Step, norm: str, folded: dict[str, str]) -> str:
    """Find the path of a folded convolution, which has its BatchNorm's, from its weight's name.

    Equal weights are stored once, under the first one's name. The later convolutions are then
    placed beside their BatchNorms as the first is beside its own.
    """
    owners = _weight_owners(step)
    for owner in owners:
        if folded.setdefault(owner, norm) == norm:
            return owner
    parent, dot, leaf = norm.rpartition(".")
    if leaf.isdecimal() and int(leaf):
        return f"{parent}{dot}{int(leaf) - 1}"
    if owners and folded[owners[0]].rpartition(".")[2] == leaf:
        return f"{parent}{dot}{owners[0].rpartition('.')[2]}"
    return norm


def _folded_class(step: Step) -> str:
    weight = step.inputs[1]
    if step.node.op == "Gemm" or not weight or not weight.shape:
        return "Linear" if step.node.op == "Gemm" else ""
    return f"{step.node.op}{len(weight.shape) - 2}d"


def _legacy_paths(
    steps: Sequence[Step], weights: Collection[Value], calls: Calls
) -> dict[Step, str]:
    """Read paths from the TorchScript exporter's names, such as /layer1/layer1.0/conv1/Conv."""
    scopes: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        if step.node.name.startswith("/") and step.node.op != _INPUT_QUANTISER:
            scopes[step.node.name.rpartition("/")[0]].append(step)
    named = (step.node for members in scopes.values() for step in members)
    if not any(node.name.rpartition("/")[2].startswith(node.proto.op_type) for node in named):
        return {}
    origins = _origins(steps, weights)
    parents = {scope[:at] for scope in scopes for at, sign in enumerate(scope) if sign == "/"}
    of_scopes: dict[str, str] = {}
    for scope, members in scopes.items():
        later = None if scope in parents else _LATER_CALL.fullmatch(scope)
        if later and later[1] in of_scopes and _same_module(scope, scopes, origins):
            of_scopes[scope] = of_scopes[later[1]]
        else:
            of_scopes[scope] = _path_from_weight(_dotted_path(scope), members)
        calls[of_scopes[scope]][scope] = members
    return {step: of_scopes[scope] for scope, members in scopes.items() for step in members}


def _dotted_path(scope: str) -> str:
    """Turn a scope into a module path: /layer1/layer1.0 becomes layer1.0."""
    parts, previous = [], None
    for name in filter(None, scope.split("/")):
        parts.append(name.removeprefix(f"{previous}.") if previous else name)
        previous = name
    return ".".join(parts) if len(parts) <= MAX_LEVELS else scope.replace(".", "_")


def _origins(steps: Sequence[Step], weights: Collection[Value]) -> Origins:
    origins = {value: value for value in weights}
    for step in steps:
        if step.inputs and (source := step.inputs[0]) and source in origins:
            origins.update((v, origins[source]) for v in step.outputs if v and v.level != ACTIVE)
    return origins


def _same_module(scope: str, scopes: Mapping[str, list[Step]], origins: Origins) -> bool:
    """Whether relu_1 is the second call of relu, and not a module of that name."""
    first, _, number = scope.rpartition("_")
    if number != "1" and f"{first}_{int(number) - 1}" not in scopes:
        return False
    leaf = scope.rpartition("/")[2]
    if any(owner.endswith(leaf) for step in scopes[scope] for owner in _weight_owners(step)):
        return False
    used, used_first = (
        {origins[v] for step in scopes[name] for v in step.inputs if v and v in origins}
        for name in (scope, first)
    )
    ops, ops_first = ({step.node.op for step in scopes[name]} for name in (scope, first))
    return used <= used_first and not ops.isdisjoint(ops_first)


def _path_from_weight(path: str, members: Sequence[Step]) -> str:
    """Restore the modules, such as a ModuleDict, that a weight's name has and a scope lacks."""
    parent, dot, leaf = path.rpartition(".")
    later = _LATER_CALL.fullmatch(leaf)
    for step in members:
        for owner in _weight_owners(step)[:1]:
            inside = owner.removeprefix(parent + dot) if owner.startswith(parent + dot) else ""
            if inside.endswith((f".{leaf}", f".{later[1] if later else leaf}")):
                return owner
    return path
