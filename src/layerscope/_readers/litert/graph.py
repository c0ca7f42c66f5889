"""From the subgraphs of a .tflite file to one list of operators."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from flatbuffers import flexbuffers

from layerscope._readers.builder import Description, GraphBuilder, Stored
from layerscope._readers.deployed import DamageError
from layerscope._readers.litert import loops
from layerscope._readers.litert.operators import OPERAND_ORDER, STATEFUL, Call, describe
from layerscope._readers.litert.schema import FileTensor, ModelFile, Operator
from layerscope._records import Graph, Shape, Tensor

Shapes = Mapping[tuple[int, int], Shape]
"""The shapes that a real run gave, by the numbers of the subgraph and the tensor."""

_KEEP_BATCH = ("CONCATENATION", "PAD", "PADV2", "MIRROR_PAD", "CAST", "DEPTH_TO_SPACE", "MEAN")
_MOVE_DATA = ("copy", "gather", "reduction", "unknown")


class Walk:
    """Follows the first subgraph and those that it calls.

    Shapes are those of a real run if `seen` is given, and otherwise the file's, where they hold.
    Each operator's `index` attribute is the number of the top-level operator that runs it.
    """

    def __init__(self, model: ModelFile, shapes: Sequence[Shape], seen: Shapes | None) -> None:
        self.builder = GraphBuilder()
        self._subgraphs, self._seen = model.subgraphs, seen
        self._stored: dict[tuple[int, int], Tensor] = {}
        self._active: list[int] = []
        self._index = 0
        declared = [model.subgraphs[0].tensors[number] for number in model.subgraphs[0].inputs]
        pairs = list(zip(declared, shapes, strict=True))
        self._resized = any(tensor.shape != shape for tensor, shape in pairs)
        self._inputs = [self.builder.new_tensor(Tensor(t.name, s, t.dtype)) for t, s in pairs]
        self._outputs = self._run(0, self._inputs)
        if model.signatures > 1:
            self.builder.notes.append(
                f"The file has {model.signatures} signatures. Only the first graph was counted."
            )

    def finish(self, values: bool) -> Graph:
        return self.builder.finish("litert", self._inputs, self._outputs, values)

    def _run(self, number: int, arguments: Sequence[Tensor]) -> list[Tensor]:
        if number in self._active:
            raise DamageError("a subgraph calls itself")
        self._active.append(number)
        graph = self._subgraphs[number]
        known = dict(zip(graph.inputs, arguments, strict=True))

        def look_up(slot: int) -> Tensor:
            return known.get(slot) or self._store(number, slot)

        for index, op in enumerate(graph.operators):
            self._index = self._index if number else index
            slots = OPERAND_ORDER.get(op.type, range(len(op.inputs)))
            chosen = [op.inputs[slot] for slot in slots if slot < len(op.inputs)]
            results = self._apply(number, op, [look_up(slot) for slot in chosen if slot != -1])
            known.update(zip(op.outputs, results, strict=True))
        self._active.pop()
        return list(map(look_up, graph.outputs))

    def _store(self, number: int, slot: int) -> Tensor:
        """Return a constant, or a variable that keeps a recurrent layer's state."""
        if (number, slot) not in self._stored:
            entry = self._subgraphs[number].tensors[slot]
            tensor, extent = Tensor(entry.name, entry.shape, entry.dtype), entry.extent
            is_number = entry.quantization or entry.dtype not in ("int32", "int64", "bool", None)
            nbytes = extent.nbytes + entry.index_bytes if extent and entry.index_bytes else None
            stored = Stored(tensor, "data" if is_number else "setting", extent, nbytes)
            made = self.builder.store(stored) if extent else self.builder.new_tensor(tensor)
            self._stored[number, slot] = made
        return self._stored[number, slot]

    def _apply(self, number: int, op: Operator, inputs: list[Tensor]) -> list[Tensor]:
        entries = [self._subgraphs[number].tensors[slot] for slot in op.outputs]
        outputs = [Tensor(entry.name, entry.shape, entry.dtype) for entry in entries]
        name = entries[0].name if entries else op.type
        if self._seen is not None:
            shapes = [self._seen.get((number, slot)) for slot in op.outputs]
            outputs = [replace(t, shape=s) for t, s in zip(outputs, shapes, strict=True)]
        if op.type in ("IF", "WHILE", "STABLEHLO_COMPOSITE"):
            (kind, attrs), inputs = self._enter(name, number, op, inputs)
            outputs = [replace(t, shape=s.shape) for t, s in zip(outputs, inputs, strict=True)]
        else:
            kind, attrs = describe(Call(op, inputs, outputs))
            if self._seen is None:
                shapes = [self._stated_shape(op, kind, inputs, entry) for entry in entries]
                shapes = _detection_shapes(op) or shapes
                outputs = [replace(t, shape=s) for t, s in zip(outputs, shapes, strict=True)]
        description = kind, {**attrs, "index": self._index}
        stateful = op.type in STATEFUL
        return self.builder.add(name, op.type, description, inputs, outputs, stateful=stateful)

    def _stated_shape(
        self, op: Operator, kind: str, inputs: Sequence[Tensor], entry: FileTensor
    ) -> Shape | None:
        """Return the file's shape if it holds. The file has 1 for each free size, right or not."""
        data = next((tensor for tensor in inputs if tensor.role == "activation"), None)
        if data is None:
            return None if -1 in entry.signature else entry.shape
        if self._resized or -1 in entry.signature[1:]:
            return None
        if entry.shape and -1 not in entry.signature:
            return entry.shape
        if data.shape is None:
            return None
        if kind == "view":
            return entry.shape if Tensor("", entry.shape, None).elements == data.elements else None
        if not entry.shape:  # a scalar, or a shape that an old converter left out
            return () if not data.shape or kind in ("reduction", "gather", "copy") else None
        keeps_batch = kind not in _MOVE_DATA or op.type in _KEEP_BATCH
        return entry.shape if keeps_batch and data.shape[:1] == (1,) else None

    def _enter(
        self, name: str, number: int, op: Operator, inputs: list[Tensor]
    ) -> tuple[Description, list[Tensor]]:
        """Add the operators of the subgraphs that an operator runs, and return their results."""
        options, start = op.options, len(self.builder.ops)
        if op.type == "STABLEHLO_COMPOSITE":
            return ("view", {}), self._run(options["DecompositionSubgraphIndex"], inputs)
        if op.type == "IF":
            first = self._run(options["ThenSubgraphIndex"], inputs[1:])
            middle = len(self.builder.ops)
            branches = first, self._run(options["ElseSubgraphIndex"], inputs[1:])
            return ("view", {}), branches[self.builder.keep_costlier(name, start, middle)]
        condition, body = options["CondSubgraphIndex"], options["BodySubgraphIndex"]
        counters = list(map(loops.stored_integers(self._subgraphs[number]).get, op.inputs))
        trips = loops.count_trips(self._subgraphs[condition], self._subgraphs[body], counters)
        # What the body changes is no constant, even if it starts as one.
        slots = zip(
            inputs, self._subgraphs[body].inputs, self._subgraphs[body].outputs, strict=True
        )
        state = [t if a == b else self._as_variable(t) for t, a, b in slots]
        results = self._run(body, state)
        return self.builder.end_loop(name, start, trips), results

    def _as_variable(self, tensor: Tensor) -> Tensor:
        if tensor.role == "activation":
            return tensor
        return self.builder.new_tensor(replace(tensor, role="activation"))


def _detection_shapes(op: Operator) -> list[Shape | None]:
    """Return the shapes of the boxes, classes, scores and count, which the file leaves out."""
    if op.type != "TFLite_Detection_PostProcess":
        return []
    options = flexbuffers.GetRoot(op.custom_options).AsMap
    boxes = options["max_detections"].AsInt * options["max_classes_per_detection"].AsInt
    return [(1, boxes, 4), (1, boxes), (1, boxes), (1,)]
