"""Plots and self-contained HTML reports, drawn from the plain results of a workflow."""

from ._comparison import comparison_page
from ._erasure import description_page, erasure_page
from ._tables import (
    Grid,
    before_and_after,
    comparison_table,
    description_table,
    percent,
    settings_text,
)
from ._verdict import erasure_verdict
