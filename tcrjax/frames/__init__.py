"""Data frames and tables with named columns, encoded as features in the same way every time."""

from ._column import Column, holds_text, no_feature
from ._encoding import Encoding, from_frame, is_frame, learn_encoding
from ._frames import takes_frames
