"""Concept scores, their interactions, and the TCR that records both."""

from ._arguments import check_method, check_score, padded_for, scored_sample
from ._bce import BCE
from ._bootstrap import Bands, bootstrap
from ._course import Course, course
from ._covariance import Covariance
from ._dependence import Dependence
from ._describe import describe, describe_rows, describe_sample
from ._held_out import PENALTIES, describe_folds
from ._hsic import HSIC
from ._interactions import Interaction, Interference, Overlap
from ._memory import Memory, init_memory
from ._mmd import MMD
from ._mse import MSE
from ._penalty import on_every_device, penalty
from ._rate_distortion import RateDistortion
from ._record import TCR
from ._score import JointScore, Measurement, Score
