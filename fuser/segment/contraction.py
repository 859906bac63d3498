"""A DAG whose nodes can be merged, and which stays acyclic."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable

import networkx as nx


class Contraction:
    """A DAG under edge contraction, with the test of whether merging two nodes would close a cycle.

    It keeps a topological order as nodes merge (Pearce and Kelly), so a search stays between the two.
    """

    def __init__(self, graph: nx.DiGraph, priority: Callable[[Hashable], int]) -> None:
        self.graph = graph
        self.rank = {node: k for k, node in enumerate(nx.lexicographical_topological_sort(graph, priority))}

    def _reach(
        self, start: Hashable, end: Hashable, neighbours: Callable[[Hashable], Iterable]
    ) -> set | None:
        """What lies between the two and is reached from `start`, or None if that leads on to `end`."""
        low, high = sorted((self.rank[start], self.rank[end]))
        found: set[Hashable] = set()
        stack = [start]
        while stack:
            node = stack.pop()
            for neighbour in neighbours(node):
                if neighbour is end and node is not start:
                    return None
                if low < self.rank[neighbour] < high and neighbour not in found:
                    found.add(neighbour)
                    stack.append(neighbour)
        return found

    def can_merge(self, a: Hashable, b: Hashable) -> bool:
        first, second = sorted((a, b), key=self.rank.__getitem__)
        return self._reach(first, second, self.graph.successors) is not None

    def merge(self, a: Hashable, b: Hashable, merged: Hashable) -> None:
        first, second = sorted((a, b), key=self.rank.__getitem__)
        before = sorted(self._reach(second, first, self.graph.predecessors) or (), key=self.rank.__getitem__)
        after = sorted(self._reach(first, second, self.graph.successors) or (), key=self.rank.__getitem__)
        ranks = sorted(self.rank.pop(node) for node in (a, b, *before, *after))
        self.rank.update(zip((*before, merged), ranks))
        self.rank.update(zip(reversed(after), reversed(ranks)))
        sources = [node for old in (a, b) for node in self.graph.predecessors(old) if node not in (a, b)]
        targets = [node for old in (a, b) for node in self.graph.successors(old) if node not in (a, b)]
        self.graph.remove_nodes_from((a, b))
        self.graph.add_node(merged)
        self.graph.add_edges_from([*((s, merged) for s in sources), *((merged, t) for t in targets)])
