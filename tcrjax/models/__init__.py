"""Trace and erase concepts inside running networks, and ship the result.

PyTorch and Flax are imported only when a model of theirs is passed.
"""

from ._effects import Effect, Effects, effects, effects_summary, effects_table, layers_table
from ._export import FORMATS, export
from ._scrub import scrub
from ._scrubber import Scrubber
from ._texts import TextBatches
from ._trace import Trace, trace, trace_summary, trace_table

__all__ = [
    "Effect",
    "Effects",
    "Scrubber",
    "TextBatches",
    "Trace",
    "effects",
    "export",
    "scrub",
    "trace",
]
