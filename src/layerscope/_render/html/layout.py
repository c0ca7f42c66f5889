"""Places the nodes of one group of the graph in rows, with the fast-sugiyama library."""

import functools
from typing import NamedTuple

from fast_sugiyama import from_edges

Point = tuple[float, int]
Link = tuple[int, int]

MAX_BENDS = 600
"""Above this many bends, long edges are left out of the layout, and are drawn as arcs."""
_LANE_WIDTH = 0.1  # of an edge that passes a row, as a share of a node's width


class Layout(NamedTuple):
    """A point is (column, row), in units of one node. `bends` has the points of each link."""

    nodes: list[Point]
    bends: list[list[Point]]


@functools.lru_cache(maxsize=256)
def lay_out(count: int, links: tuple[Link, ...]) -> Layout:
    """Place `count` nodes. Each link leads from a lower number to a higher one."""
    placed = _short_links(links) if sum(b - a - 1 for a, b in links) > MAX_BENDS else links
    linked = sorted({node for link in placed for node in link})
    numbers = {node: number for number, node in enumerate(linked)}
    pairs = [(numbers[a], numbers[b]) for a, b in placed]
    parts = from_edges(pairs, vertex_spacing=1, dummy_size=_LANE_WIDTH) if pairs else []
    nodes: dict[int, Point] = {}
    bends: dict[Link, list[Point]] = {}
    left = 0.0
    for positions, _, _, edges in sorted(parts, key=lambda part: min(part[0])):
        start, top = min(x for _, (x, _) in positions), max(y for _, (_, y) in positions)
        points = {int(n): (round(left + x - start, 2), round(top - y)) for n, (x, y) in positions}
        nodes |= {linked[n]: point for n, point in points.items() if n < len(linked)}
        steps = [(int(a), int(b)) for a, b in edges or ()]
        following = dict(steps)  # the library numbers its bends after the nodes
        for source, target in (step for step in steps if step[0] < len(linked)):
            path = []
            while target >= len(linked):
                path.append(points[target])
                target = following[target]
            bends[linked[source], linked[target]] = path
        left = max(x for x, _ in points.values()) + 1
    loose = [node for node in range(count) if node not in nodes]
    nodes |= {node: (left, row) for row, node in enumerate(loose)}
    return Layout([nodes[node] for node in range(count)], [bends.get(link, []) for link in links])


def _short_links(links: tuple[Link, ...]) -> tuple[Link, ...]:
    """Keep each node's links to its nearest source and its nearest target."""
    sources = {b: (a, b) for a, b in sorted(links)}
    targets = {a: (a, b) for a, b in sorted(links, reverse=True)}
    return tuple(sorted({*sources.values(), *targets.values()}))
