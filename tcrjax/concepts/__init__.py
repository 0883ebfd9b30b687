"""Concept scores, their interactions, and the TCR that records both."""

from ._bce import BCE
from ._describe import check_method, describe, describe_rows, describe_sample
from ._interactions import Interaction, Interference, Overlap
from ._mse import MSE
from ._record import TCR
from ._score import JointScore, Measurement, Score
