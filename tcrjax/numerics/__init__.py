"""Numerical building blocks that the other packages share.

Only the names that `tcrjax` exports at its top level are public.
"""

from ._batches import batch_drawer, descend, row_drawer
from ._centre import centre, column_means, gram_rows, shares, standardise
from ._compile import Status, compiled, in_turn, is_traced, precise, replace_if, status_of
from ._concepts import Concept, Concepts, Layout, as_concepts, join
from ._given import GIVEN, beyond, pools_by_default, separate, with_given
from ._groups import in_groups
from ._inputs import (
    as_array,
    as_features,
    as_numbers,
    as_setting,
    as_weights,
    cast_like,
    check_count,
    check_finite,
    first_row,
    require_key,
    seed_of,
    spread_over,
    widen,
)
from ._kernels import (
    fourier_features,
    gaussian_kernel,
    pair_bandwidths,
    squared_distances,
    summed_mmd,
    unit_rows,
)
from ._labels import Labels, MissingLabelError, encode, labels
from ._logistic import (
    Probe,
    cold_start,
    fit_logistic,
    in_basis,
    log_losses,
    logits,
    predicted_class,
    refit_logistic,
)
from ._moments import Moments, check_alone, sample_moments
from ._psd import gram, inverse_root, numerical_rank, principal_axes, solve_psd, whitener
from ._rates import check_normalisable, coding_rate, kernel_rate, layer_norm, rate_needs_pairs
from ._regression import (
    Regression,
    Removal,
    above_rounding,
    explained_covariance,
    leace_factors,
    leace_removal,
    least_squares,
    regress,
    ridge_regression,
    surviving_columns,
)
from ._safe import safe_divide, safe_power, safe_sqrt
from ._sample import Sample, as_sample
from ._shown import Shown
from ._sources import row_identities, source_codes, with_copies
from ._streaming import labels_only, lazy_features, moments, on_disk, read_chunks, summarise
from ._sweep import sweep
