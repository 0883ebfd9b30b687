"""Persistence of a scored graph, and distances between persistence diagrams."""

from ._distances import bottleneck, matching, transport_cost, wasserstein
from ._persistence import MergeTree, Persistence, persistence
from ._persistence import unchecked_persistence as unchecked_persistence

__all__ = [
    "MergeTree",
    "Persistence",
    "bottleneck",
    "matching",
    "persistence",
    "transport_cost",
    "wasserstein",
]
