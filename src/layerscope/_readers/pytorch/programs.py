"""Finds the layers inside TorchScript and exported programs, which call no Python module."""

import functools
import re
from collections.abc import Mapping

import torch
from torch import nn

from layerscope._base.errors import describe
from layerscope._readers.pytorch import internals
from layerscope._readers.pytorch.scopes import Forward, NamedModule, Scopes


def traceable_forward(layer: NamedModule, scopes: Scopes) -> Forward | None:
    """Return the module's forward in a form that reports each inner layer to `scopes`."""
    module = layer.module
    if isinstance(module, torch.jit.ScriptModule):
        return functools.partial(_run_script, layer) if hasattr(module, "forward") else None
    if isinstance(module, torch.fx.GraphModule) and internals.is_exported(module):
        return functools.partial(_run_export, layer, scopes)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        # Replicas would run unseen in other threads, and a broadcast would wait for other ranks.
        return lambda *args, **kwargs: module.module(*args, **kwargs)
    forward: Forward = module.forward
    return forward


def describe_cause(error: BaseException, from_operator: Exception | None) -> str:
    """Describe the error in one line. TorchScript adds a listing, and drops the real message."""
    if "TorchScript" not in str(error):
        return describe(error).replace("RejectedError: ", "an error: ")
    if from_operator:
        return describe_cause(from_operator, None)
    last = re.split(r"\n(?=[\w.]*(?:Error|Exception): )", str(error))[-1]
    return " ".join(last.split()).removeprefix("builtins.")[:400]


def reads_memory(module: nn.Module) -> bool:
    """Return whether a script reads a tensor's values without calling an operator."""
    graph = getattr(module, "inlined_graph", None) if hasattr(module, "forward") else None
    return graph is not None and bool(graph.findAllNodes("prim::tolist"))


def _join_path(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _run_script(layer: NamedModule, *args: object, **kwargs: object) -> object:
    """Run a copy of the script's graph that has markers around each call of a submodule."""
    method = internals.script_method(layer.module, "forward")
    rest = method.schema.arguments[1 + len(args) :]
    if kwargs.keys() - {a.name for a in rest} or len(args) >= len(method.schema.arguments):
        return method(*args, **kwargs)  # for its own account of what is wrong
    args += tuple(kwargs.get(argument.name, argument.default_value) for argument in rest)
    return internals.run_script_graph(
        _graph_with_markers(layer.module, "forward", layer.path), layer.module, args
    )


def _graph_with_markers(module: nn.Module, method: str, path: str) -> torch.Graph:
    graph = internals.script_method(module, method).graph.copy()
    _inline_calls(graph, graph.block(), {next(graph.inputs()).unique(): (module, path)}, path)
    return graph


def _inline_calls(
    graph: torch.Graph, block: torch.Block, owners: dict[int, tuple[nn.Module, str]], scope: str
) -> None:
    for node in list(block.nodes()):
        for inner in node.blocks():
            _inline_calls(graph, inner, owners, scope)
        if node.kind() == "prim::mkldnn_convolution":
            _dispatch_convolution(graph, node)
            continue
        if node.kind() not in ("prim::GetAttr", "prim::CallMethod"):
            continue
        owner, path = owners.get(node.inputsAt(0).unique(), (None, ""))
        name = node.s("name")
        if owner is not None and node.kind() == "prim::CallMethod":
            _inline(
                graph, node, _graph_with_markers(owner, name, path), None if path == scope else path
            )
        elif owner is not None and (child := dict(internals.children(owner)).get(name)) is not None:
            owners[node.output().unique()] = child, _join_path(path, name)


def _dispatch_convolution(graph: torch.Graph, node: torch.Node) -> None:
    """Replace optimize_for_inference's convolution, which bypasses the dispatcher."""
    data, weight, bias, stride, padding, *rest = node.inputs()
    visible = graph.create("aten::mkldnn_convolution", [data, weight, bias, padding, stride, *rest])
    visible.insertBefore(node)
    node.output().replaceAllUsesWith(visible.output())
    node.destroy()


def _inline(graph: torch.Graph, node: torch.Node, callee: torch.Graph, path: str | None) -> None:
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


def _run_export(layer: NamedModule, scopes: Scopes, *args: object, **kwargs: object) -> object:
    flat = internals.flat_arguments(layer.module, args, kwargs)
    calls = _ModuleCalls(layer, scopes)
    results = _ScopedInterpreter(layer.module, calls).run(*flat, enable_io_processing=False)
    calls.move_to({}, ())
    return layer.module.graph.process_outputs(results)


class _ModuleCalls:
    """Follows the calls of modules that each node of an exported graph says it came from.

    A layer's shapes are worked out later, from the tensors that cross its border. That would
    merge the calls of a repeated layer, which takes those of its first and last nodes instead.
    """

    def __init__(self, layer: NamedModule, scopes: Scopes) -> None:
        self._root, self._scopes = layer.path, scopes
        self._open: list[str] = []
        keys = {key for node in layer.module.graph.nodes for key in _module_stack(node)}
        self._repeated = {key.partition("@")[0] for key in keys if "@" in key}
        self.last_result: object = None

    def move_to(self, stack: Mapping[str, tuple[str, object]], operands: object) -> None:
        keys = [key for key, (name, _) in stack.items() if name]
        while self._open != keys[: len(self._open)]:
            self._scopes.leave(self.last_result if self._open.pop() in self._repeated else None)
        for key, (name, cls) in stack.items():
            if key in self._open:
                continue
            path = _join_path(self._root, re.sub(r"^L\['self'\]\.?|_orig_mod\.?|@\d+$", "", name))
            self._scopes.types[path] = getattr(cls, "__name__", str(cls).rpartition(".")[2])
            if name:
                self._scopes.enter(path, operands if key in self._repeated else None)
                self._open.append(key)


def _module_stack(node: torch.fx.Node) -> Mapping[str, tuple[str, object]]:
    return node.meta.get("nn_module_stack") or {}


class _ScopedInterpreter(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, module: nn.Module, calls: _ModuleCalls) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._calls = calls

    def get_attr(self, target: str, args: object, kwargs: object) -> object:
        """Interpret the body of a branch or a no_grad block too, which is a separate graph."""
        value = super().get_attr(target, args, kwargs)
        if not isinstance(value, torch.fx.GraphModule):
            return value
        return lambda *operands: _ScopedInterpreter(value, self._calls).run(*operands)

    def run_node(self, node: torch.fx.Node) -> object:
        if node.op != "call_function" or not _module_stack(node):
            return super().run_node(node)
        operands = [
            self.env[operand] for operand in node.all_input_nodes if operand.op != "get_attr"
        ]
        self._calls.move_to(_module_stack(node), operands)
        result = self._calls.last_result = super().run_node(node)
        return result
