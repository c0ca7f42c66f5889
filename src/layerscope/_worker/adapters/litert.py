"""Runs a .tflite file.

Options: `numbered`, for a signature of args_0, ... and output_0, ...; `operators`, those to trace.
"""

from __future__ import annotations

import importlib
from importlib.util import find_spec
from typing import Any

from .. import host
from . import Arrays, Json, Spec

# Boards with an old Python have LiteRT under its old name.
_OLD = not find_spec("ai_edge_litert") and find_spec("tflite_runtime")
_PACKAGE = importlib.import_module("tflite_runtime" if _OLD else "ai_edge_litert")
_API = importlib.import_module(f"{_PACKAGE.__name__}.interpreter")


class Adapter:
    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._threads = spec.threads or host.usable_cores()
        self._interpreter = interpreter = self._open(model_path=spec.files[0])
        self._inputs, self._outputs = _ports(interpreter, bool(spec.options.get("numbered")))
        self._is_allocated = False
        self._set_inputs(spec.feeds)
        self.run = interpreter.invoke

    def _set_inputs(self, feeds: Arrays) -> None:
        pairs = [(self._inputs[index], array) for index, array in enumerate(feeds.values())]
        resized = [(port, array) for port, array in pairs if tuple(port["shape"]) != array.shape]
        for port, array in resized:
            self._interpreter.resize_tensor_input(port["index"], array.shape)
            port["shape"] = array.shape
        if resized or not self._is_allocated:
            self._interpreter.allocate_tensors()
            self._is_allocated = True
        for port, array in pairs:
            self._interpreter.set_tensor(port["index"], array.astype(port["dtype"]))

    def infer(self, feeds: Arrays) -> Arrays:
        self._set_inputs(feeds)
        self.run()
        names = [port["name"] for port in self._outputs]
        if len(set(names)) < len(names):
            names = [f"output_{index}" for index in range(len(names))]
        tensors = (self._interpreter.get_tensor(port["index"]) for port in self._outputs)
        return dict(zip(names, tensors))

    def trace(self, runs: int) -> list[Json]:
        if _OLD:  # it lacks the schema, with which an operator is taken out of the model
            return []
        from .litert_operators import time_operators

        spec = self._spec
        pairs = zip(self._inputs, spec.feeds.values())
        feeds = {port["index"]: array.astype(port["dtype"]) for port, array in pairs}
        rows = time_operators(spec.files[0], feeds, spec.options["operators"], runs, self._start)
        if "provider" not in spec.options:
            return rows
        parts = self._find_parts()
        return [{**row, "part": parts.get(row["index"])} for row in rows]

    def _start(self, content: bytes) -> Any:
        return self._open(model_content=content)

    def _open(self, **model: object) -> Any:
        provider = self._spec.options.get("provider", "xnnpack")
        options = dict(self._spec.options.get("provider_options", {}))
        if provider != "xnnpack":
            builtin = _API.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            model["experimental_op_resolver_type"] = builtin
        if "library" in options:
            model["experimental_delegates"] = [_API.load_delegate(options.pop("library"), options)]
        elif options or provider not in ("xnnpack", "cpu"):
            raise RuntimeError(
                "In Python, LiteRT has xnnpack and cpu, with no options. Give another delegate's "
                "file as --provider external:library=FILE.so, or use --runner benchmark_model."
            )
        return _API.Interpreter(**model, num_threads=self._threads)

    def _find_parts(self) -> dict[int, int]:
        """Return the number of the delegate's part, for each operator that it took."""
        nodes = self._interpreter._get_ops_details()  # there is no public way to ask
        own = [node for node in nodes if node["op_name"] != "DELEGATE"]
        producers = {tensor: node for node in own for tensor in node["outputs"]}
        parts = {}
        for number, part in enumerate(node for node in nodes if node["op_name"] == "DELEGATE"):
            pending, edge = list(part["outputs"]), set(part["inputs"])
            while pending:
                node = producers.get(tensor := pending.pop())
                if node and tensor not in edge and node["index"] not in parts:
                    parts[node["index"]] = number
                    pending += list(node["inputs"])
        return parts

    def facts(self) -> Json:
        return {"threads": self._threads, "environment": {"litert": _PACKAGE.__version__}}


def _ports(interpreter: Any, numbered: bool) -> tuple[list[Json], list[Json]]:
    """Return the inputs and outputs. Only the signature keeps a converted model's order."""
    if not numbered:
        return interpreter.get_input_details(), interpreter.get_output_details()
    runner = interpreter.get_signature_runner()
    return _in_order(runner.get_input_details()), _in_order(runner.get_output_details())


def _in_order(ports: Json) -> list[Json]:
    return [ports[name] for name in sorted(ports, key=lambda name: (len(name), name))]
