"""Trace and erase concepts inside running networks, and ship the result.

PyTorch and Flax are imported only when a model of theirs is passed.
"""

from tcrjax.exporting import export

from ._effects import TITLES, Effect, Effects, effects, effects_summary, effects_table, layers_table
from ._scrub import scrub
from ._scrubber import Scrubber
from ._text_model import TextModel
from ._texts import TextBatches, is_chat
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
