"""The sentences and tables in which a scorecard is printed, made from its plain values."""

from ._headlines import AUTO_ADVICE, findings_text, headlines, next_step
from ._text import (
    leakage_table,
    negative_note,
    neighbours_table,
    ranged,
    remarks,
    scorecard_summary,
    titled_summary,
    utility_table,
)
