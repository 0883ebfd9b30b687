"""Arrays in, arrays out: moments, solves, probes and kernels."""

from ._batches import batch_drawer, descend, random_order, row_drawer, source_places, training_step
from ._given import (
    GIVEN,
    MANY_CLASSES,
    Blocks,
    beyond,
    partialled,
    pools_by_default,
    separate,
    supported,
    with_given,
    with_members,
)
from ._kernels import (
    fourier_features,
    gaussian_kernel,
    grouped_mmd,
    pair_bandwidths,
    squared_distances,
    summed_mmd,
    unit_rows,
)
from ._layers import Layer, random_layer, random_layers, relu_network
from ._leace import (
    Removal,
    leace_removal,
    regularised_removal,
    shrinkage_share,
    shrunk,
    surviving_columns,
)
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
from ._psd import gram, inverse_root, pca_whitening, principal_axes, solve_psd, whitener
from ._rates import check_normalisable, coding_rate, kernel_rate, layer_norm, rate_needs_pairs
from ._regression import (
    LARGE_ROUNDING_ERROR,
    Regression,
    above_rounding,
    explained_covariance,
    least_squares,
    predicted,
    regress,
    ridge_regression,
    rounding_error_of,
)
from ._resolve import from_rows, resolved, resolved_alike, warn_if_imprecise
from ._streaming import Stream, labels_only, lazy_features, moments, on_disk, read_chunks, summarise
