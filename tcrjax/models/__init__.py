"""Trace, erase and steer concepts inside running networks, and ship the result.

PyTorch and Flax are imported only when a model of theirs is passed.
"""

from tcrjax.exporting import export

from ._effects import TITLES, Effect, Effects, effects, effects_summary, effects_table, layers_table
from ._scrub import scrub
from ._scrubber import Scrubber
from ._steer import steer
from ._steering import Steering
from ._steering_effects import (
    EDITS,
    Outcome,
    SteeringEffects,
    kept_table,
    outcomes_table,
    steering_effects,
    steering_summary,
)
from ._text_model import TextModel
from ._texts import TextBatches, is_chat
from ._trace import Trace, trace, trace_summary, trace_table

__all__ = [
    "Effect",
    "Effects",
    "Outcome",
    "Scrubber",
    "Steering",
    "SteeringEffects",
    "TextBatches",
    "Trace",
    "effects",
    "export",
    "scrub",
    "steer",
    "steering_effects",
    "trace",
]
