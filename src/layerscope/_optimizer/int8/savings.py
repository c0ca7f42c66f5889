"""The time that int8 saves in each layer, and what the conversions around the layers cost."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from layerscope._onnx.quantization.plan import Topology
from layerscope._records import Graph, Kernel

_ASSUMED_SAVING = 0.5
"""The share of its time that a layer is assumed to save, if the runtime does not time it."""
_MIN_EDGE_MACS = 15
"""Converting one element costs at least as much as this many float MACs."""


class Profile(NamedTuple):
    """Microseconds for one inference: in all, and in each layer that the runtime timed."""

    total_us: float
    layers_us: Mapping[str, float]

    def scale_to(self, total_us: float) -> "Profile":
        factor = total_us / self.total_us
        return Profile(total_us, {name: factor * time for name, time in self.layers_us.items()})


class LayerTimes:
    """Sums the time of kernels by layer, for the float model first and then for int8 ones.

    An activation that shared a layer's kernel in float stays part of that layer. In int8 it may
    run by itself, and undo the layer's gain.
    """

    def __init__(self, layers: Collection[str]) -> None:
        self._owners = {name: name for name in layers}

    def charge(self, kernels: Iterable[Kernel], graph: Graph) -> dict[str, float]:
        times: dict[str, float] = {}
        for kernel in (kernel for kernel in kernels if not kernel.inserted):
            names = [graph.ops[index].name for index in kernel.operators]
            if layer := next(filter(None, map(self._owners.get, names)), None):
                times[layer] = times.get(layer, 0) + (kernel.time_us or 0)
                self._owners = dict.fromkeys(names, layer) | self._owners
        return times


@dataclass(frozen=True)
class Savings:
    """The time saved by each layer: measured for the `timed` ones, and else estimated from MACs.

    `edge_us` is the time to convert one element between float and int8, its layout included.
    """

    topology: Topology
    elements: Mapping[str, int]
    layers_us: Mapping[str, float]
    edge_us: float
    timed: Collection[str] = ()

    @classmethod
    def from_profiles(
        cls,
        topology: Topology,
        elements: Mapping[str, int],
        macs: Mapping[str, int],
        before: Profile,
        after: Profile,
    ) -> "Savings":
        """Compare the float model with one in which all the layers of `macs` are int8."""
        timed = macs.keys() & before.layers_us.keys() & after.layers_us.keys()
        float_us = sum(before.layers_us[name] for name in timed) or before.total_us
        mac_us = float_us / max(sum(macs[name] for name in timed or macs), 1)
        saved = {name: _ASSUMED_SAVING * mac_us * count for name, count in macs.items()}
        saved |= {name: before.layers_us[name] - after.layers_us[name] for name in timed}
        added = after.total_us - before.total_us + sum(saved.values())
        converted = sum(elements.get(tensor, 0) for tensor in topology.edges(macs))
        edge_us = max(added / converted if converted else 0, _MIN_EDGE_MACS * mac_us)
        return cls(topology, elements, saved, edge_us, timed)

    def net(self, layers: Collection[str]) -> float:
        """Predict the time that quantising these layers saves, after the conversions."""
        converted = sum(self.elements.get(tensor, 0) for tensor in self.topology.edges(layers))
        return sum(self.layers_us[name] for name in layers) - self.edge_us * converted

    def prune(self, layers: frozenset[str]) -> frozenset[str]:
        """Remove each layer, and each connected group of layers, that costs more than it saves."""
        while True:
            before, best = layers, self.net(layers)
            singles = ({op.name} for op in self.topology.operators if op.name in before)
            for group in (*singles, *self.topology.groups(before)):
                if (saving := self.net(layers - group)) > best:
                    layers, best = layers - group, saving
            if layers == before:
                return layers
