"""Plots and self-contained HTML reports, drawn from the plain results of a workflow."""

from tcrjax.audit import attack_summary, attack_table, equivariance_summary, sweep_table
from tcrjax.core import fields, plain
from tcrjax.erasers import comparison_table, verdicts_table
from tcrjax.wording import leakage_table, utility_table

from ._audit import audit_page, sweep_page
from ._comparison import comparison_page
from ._distill import distill_page, distill_table, gains_table, top_crops_png
from ._erasure import description_page, erasure_page
from ._models import scrub_page, trace_page
from ._results import result_figure, result_png
from ._scorecard import check_page
from ._tables import description_table
from ._verdict import audit_verdict, caveats, erasure_verdict, sweep_verdict
