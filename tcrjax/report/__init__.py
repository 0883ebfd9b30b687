"""Plots and self-contained HTML reports, drawn from the plain results of a workflow."""

from ._audit import attack_summary, attack_table, audit_page, equivariance_summary
from ._audit_verdict import audit_headlines, audit_verdict
from ._comparison import comparison_page
from ._distill import distill_page, distill_table, gains_table, top_crops_png
from ._erasure import description_page, erasure_page
from ._plain import fields, plain
from ._results import result_figure, result_png, result_text
from ._scorecard import check_page, leakage_table, scorecard_summary, utility_table
from ._sweep import sweep_page, sweep_table, sweep_verdict
from ._tables import (
    Grid,
    comparison_table,
    description_table,
    percent,
    settings_text,
    verdicts_table,
)
from ._verdict import caveats, erasure_verdict, summary_headlines
