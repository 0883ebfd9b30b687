"""Which products with weights read a residual stream, from the flow of data in one pass.

A residual sum adds a value to something that was computed from it through weights. What lies
between is a branch, and the first weights in it are its readers. Neither names nor norms matter.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Lineage(NamedTuple):
    """What a value was computed from. Both are sets of a `Graph`'s nodes, with a bit for each.

    Attributes:
        carried: the nodes that reach it with no weight matrix between. Empty for a value that does
            not depend on the data, such as a mask or a position's embedding.
        ancestors: the inputs, products and sums that reach it in any way.
    """

    carried: int = 0
    ancestors: int = 0


def union(parts: Iterable[Lineage]) -> Lineage:
    columns = zip(Lineage(), *parts, strict=True)
    return Lineage(*(functools.reduce(operator.or_, column) for column in columns))


class Streams(NamedTuple):
    """`readers` are products, and `sums` the values of the residual streams, in running order."""

    readers: set[int]
    sums: list[Lineage]


class _Sum(NamedTuple):
    node: int
    result: Lineage
    branch: list[int]
    bypassed: int


class Graph:
    """Records each product with weights, and each sum, as a model runs."""

    def __init__(self) -> None:
        self.nodes = (1 << index for index in itertools.count())
        self.operands: dict[int, Lineage] = {}  # of products, and of sums
        self.products: set[int] = set()
        self.sums: list[_Sum] = []

    def source(self, before: Lineage = Lineage()) -> Lineage:
        """An input, or what weights have made of `before`. Its node is `carried`."""
        node = next(self.nodes)
        return Lineage(node, before.ancestors | node)

    def product(self, operand: Lineage) -> Lineage:
        result = self.source(operand)
        self.operands[result.carried] = operand
        self.products.add(result.carried)
        return result

    def add(self, terms: list[Lineage]) -> Lineage:
        result = union(terms)
        for skip, other in itertools.permutations(terms, 2):
            branch = [
                own for own in _bits(other.ancestors & ~skip.ancestors) if own in self.operands
            ]
            products = (own for own in branch if own in self.products)
            if bypassed := sum(
                own for own in products if self.operands[own].carried & skip.carried
            ):
                node = next(self.nodes)
                self.operands[node] = result
                result = Lineage(result.carried, result.ancestors | node)
                self.sums.append(_Sum(node, result, branch, bypassed))
                break
        return result

    def streams(self, output: Lineage) -> Streams:
        """Those that reach the `output`, or all if nothing is known of it."""
        # A branch may have residual sums of its own, as Mamba's has. Those are no stream.
        inside: set[int] = set()
        outer: list[_Sum] = []
        for own in reversed(self.sums):
            if own.node not in inside and own.node & (output.ancestors or own.node):
                outer.insert(0, own)
                inside.update(n for n in own.branch if self.operands[n].ancestors & own.bypassed)
        readers: set[int] = set()
        earlier = 0  # cross-attention reads the stream of an encoder
        for own in outer:
            readers.update(_bits(own.bypassed))
            others = (n for n in own.branch if n in self.products and n not in inside)
            readers.update(n for n in others if self.operands[n].carried & earlier)
            earlier |= own.result.carried
        return Streams(readers, [own.result for own in outer])


def _bits(nodes: int) -> Iterator[int]:
    while nodes:
        yield (lowest := nodes & -nodes)
        nodes ^= lowest
