"""Plots and self-contained HTML reports, drawn from the plain results of a workflow."""

from tcrjax.audit import attack_summary, attack_table, equivariance_summary, sweep_table
from tcrjax.core import fields, plain
from tcrjax.erasers import comparison_table, verdicts_table
from tcrjax.wording import leakage_table, utility_table

from ._audit import audit_page, audit_verdict, sweep_page, sweep_verdict
from ._comparison import comparison_page
from ._discover import discovery_page
from ._distill import distill_page, distill_table, gains_table, top_crops_png
from ._erasure import erasure_page, erasure_verdict
from ._models import scrub_page, trace_page
from ._results import result_figure, result_png
from ._scorecard import caveats, check_page
from ._steering import steer_page
from ._topology import description_page, description_table
