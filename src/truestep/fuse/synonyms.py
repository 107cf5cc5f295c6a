"""Finding the work that the paths through a step have in common after they have parted.

Each path passes its Python numbers as arguments of its own. So whatever follows a branch looks
different on each path, and a program would do it once for each, reductions included. Most of those
numbers are equal. A program that takes one for the other holds for as long as they stay so.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from truestep.fuse.graph import SharedGraph
from truestep.fuse.structure import same
from truestep.fuse.traces import Trace
from truestep.program.builder import needed


class Argument(NamedTuple):
    place: int  # in the scalars of its path
    path: int
    node: int


Synonyms = tuple[tuple[Argument, Argument], ...]  # an argument, and an earlier path's equal one


def find_synonyms(graph: SharedGraph, paths: Sequence[Trace]) -> Synonyms:
    """Arguments are paired in their order, so that few are paired by chance."""
    arguments = [_arguments(graph, trace, path) for path, trace in enumerate(paths)]
    texts = [[repr(paths[x.path].scalars[x.place]) for x in own] for own in arguments]
    pairs: dict[int, tuple[Argument, Argument]] = {}
    for later, own in enumerate(arguments):
        earlier_nodes = {argument.node for other in arguments[:later] for argument in other}
        for other, text in zip(arguments[:later], texts):
            matcher = SequenceMatcher(None, texts[later], text, autojunk=False)
            for start, other_start, count in matcher.get_matching_blocks():
                for pair in zip(own[start : start + count], other[other_start:]):
                    if pair[0].node not in earlier_nodes:
                        pairs.setdefault(pair[0].node, pair)
    return tuple(pairs.values())


def hold(synonyms: Synonyms, paths: Sequence[Trace]) -> bool:
    return not synonyms or same(
        [paths[path].scalars[place] for (place, path, _), _ in synonyms],
        [paths[path].scalars[place] for _, (place, path, _) in synonyms],
    )


class Renaming:
    """Gives each node as it is with the earliest of each set of synonyms."""

    def __init__(self, graph: SharedGraph, synonyms: Synonyms) -> None:
        self._graph = graph
        self._new: dict[int, int] = {}
        for later, earlier in synonyms:
            self._new[later.node] = self._new.get(earlier.node, earlier.node)

    def __call__(self, root: int) -> int:
        graph, new = self._graph, self._new
        for number in needed(graph.nodes, [root], new):
            if number not in new:
                op, inputs, dtype, attribute = graph.nodes[number]
                new[number] = graph.node(op, tuple([new[i] for i in inputs]), dtype, attribute)
        return new[root]


def _arguments(graph: SharedGraph, trace: Trace, path: int) -> list[Argument]:
    effects = trace.effects
    roots = [node for node, _ in (*effects.branches, *effects.new_tensors, *effects.numbers)]
    roots += [node for node in effects.written if node is not None]
    roots += [node for trap in effects.traps for node in trap.nodes]
    used = ((node, graph.nodes[node]) for node in needed(graph.nodes, roots))
    return sorted(
        Argument(int(name.partition("#")[2]), path, node)
        for node, (op, _, _, name) in used
        if op == "argument"
    )
