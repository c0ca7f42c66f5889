"""Finds the layers inside TorchScript and exported programs, which call no Python module."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from layerscope._base.errors import describe
from layerscope._readers.pytorch import internals
from layerscope._readers.pytorch.scopes import Place, Scopes


def forward_of(place: Place, scopes: Scopes) -> Callable[..., Any] | None:
    """The module's forward, in a form that tells `scopes` of each layer inside it."""
    module = place.module
    if isinstance(module, torch.jit.ScriptModule):
        return functools.partial(_run_script, place) if hasattr(module, "forward") else None
    if isinstance(module, torch.fx.GraphModule) and internals.is_exported(module):
        return functools.partial(_run_export, place, scopes)
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        # Replicas would run unseen in other threads, and a broadcast would wait for other ranks.
        return lambda *args, **kwargs: module.module(*args, **kwargs)
    forward: Callable[..., Any] = module.forward
    return forward


def cause(error: BaseException, from_operator: Exception | None) -> str:
    """The error in one line. TorchScript adds a listing, and loses an operator's own words."""
    if "TorchScript" not in str(error):
        return describe(error).replace("RejectedError: ", "an error: ")
    if from_operator:
        return cause(from_operator, None)
    last = re.split(r"\n(?=[\w.]*(?:Error|Exception): )", str(error))[-1]
    return " ".join(last.split()).removeprefix("builtins.")[:400]


def reads_memory(module: Any) -> bool:
    """Whether a script reads a tensor's values in a way that no operator shows."""
    graph = getattr(module, "inlined_graph", None) if hasattr(module, "forward") else None
    return graph is not None and bool(graph.findAllNodes("prim::tolist"))


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _run_script(place: Place, *args: Any, **kwargs: Any) -> Any:
    """Runs a copy of the script's graph with a marker round each call of a submodule."""
    method = internals.script_method(place.module, "forward")
    rest = method.schema.arguments[1 + len(args) :]
    if kwargs.keys() - {a.name for a in rest} or len(args) >= len(method.schema.arguments):
        return method(*args, **kwargs)  # for its own account of what is wrong
    args += tuple(kwargs.get(argument.name, argument.default_value) for argument in rest)
    return internals.run_script_graph(
        _marked(place.module, "forward", place.path), place.module, args
    )


def _marked(module: Any, method: str, path: str) -> Any:
    graph = internals.script_method(module, method).graph.copy()
    _inline_calls(graph, graph.block(), {next(graph.inputs()).unique(): (module, path)}, path)
    return graph


def _inline_calls(graph: Any, block: Any, owners: dict[int, tuple[Any, str]], here: str) -> None:
    for node in list(block.nodes()):
        for inner in node.blocks():
            _inline_calls(graph, inner, owners, here)
        if node.kind() == "prim::mkldnn_convolution":
            _dispatch_convolution(graph, node)
            continue
        if node.kind() not in ("prim::GetAttr", "prim::CallMethod"):
            continue
        owner, path = owners.get(node.inputsAt(0).unique(), (None, ""))
        name = node.s("name")
        if owner is not None and node.kind() == "prim::CallMethod":
            _inline(graph, node, _marked(owner, name, path), None if path == here else path)
        elif owner is not None and (child := dict(internals.children(owner)).get(name)) is not None:
            owners[node.output().unique()] = child, _join(path, name)


def _dispatch_convolution(graph: Any, node: Any) -> None:
    """optimize_for_inference's convolution calls its kernel directly, where no mode sees it."""
    data, weight, bias, stride, padding, *rest = node.inputs()
    visible = graph.create("aten::mkldnn_convolution", [data, weight, bias, padding, stride, *rest])
    visible.insertBefore(node)
    node.output().replaceAllUsesWith(visible.output())
    node.destroy()


def _inline(graph: Any, node: Any, callee: Any, path: str | None) -> None:
    arguments = list(node.inputs())
    graph.setInsertPoint(node)
    if path:
        internals.insert_marker(graph, path, arguments)
    results = graph.insertGraph(callee, arguments)
    if path:
        internals.insert_marker(graph, None, results)
    for old, new in zip(node.outputs(), results, strict=True):
        old.replaceAllUsesWith(new)
    graph.setInsertPoint(graph.block())
    node.destroy()


def _run_export(place: Place, scopes: Scopes, *args: Any, **kwargs: Any) -> Any:
    flat = internals.flat_arguments(place.module, args, kwargs)
    calls = _ModuleCalls(place, scopes)
    results = _ScopedInterpreter(place.module, calls).run(*flat, enable_io_processing=False)
    calls.move_to({}, ())
    return place.module.graph.process_outputs(results)


class _ModuleCalls:
    """Follows the calls of modules that each node of an exported graph says it came from.

    A layer's shapes are worked out later, from the tensors that cross its border. That would
    merge the calls of a repeated layer, which takes those of its first and last nodes instead.
    """

    def __init__(self, place: Place, scopes: Scopes) -> None:
        self._root, self._scopes = place.path, scopes
        self._open: list[str] = []
        keys = {key for node in place.module.graph.nodes for key in _stack(node)}
        self._repeated = {key.partition("@")[0] for key in keys if "@" in key}
        self.last_result: Any = None

    def move_to(self, stack: Mapping[str, Any], operands: Any) -> None:
        keys = [key for key, (name, _) in stack.items() if name]
        while self._open != keys[: len(self._open)]:
            self._scopes.leave(self.last_result if self._open.pop() in self._repeated else None)
        for key, (name, cls) in stack.items():
            if key in self._open:
                continue
            path = _join(self._root, re.sub(r"^L\['self'\]\.?|_orig_mod\.?|@\d+$", "", name))
            self._scopes.types[path] = getattr(cls, "__name__", str(cls).rpartition(".")[2])
            if name:
                self._scopes.enter(path, operands if key in self._repeated else None)
                self._open.append(key)


def _stack(node: Any) -> Mapping[str, Any]:
    return node.meta.get("nn_module_stack") or {}


class _ScopedInterpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: Any, calls: _ModuleCalls) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._calls = calls

    def get_attr(self, target: str, args: Any, kwargs: Any) -> Any:
        """The body of a branch or of a no_grad block is a graph of its own."""
        value = super().get_attr(target, args, kwargs)
        if not isinstance(value, torch.fx.GraphModule):
            return value
        return lambda *operands: _ScopedInterpreter(value, self._calls).run(*operands)

    def run_node(self, node: Any) -> Any:
        if node.op != "call_function" or not _stack(node):
            return super().run_node(node)
        operands = [self.env[one] for one in node.all_input_nodes if one.op != "get_attr"]
        self._calls.move_to(_stack(node), operands)
        result = self._calls.last_result = super().run_node(node)
        return result
