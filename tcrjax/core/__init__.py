"""What every public call does first and last: checked rows and labels, compiling, and display.

Only the names that `tcrjax` exports at its top level are public.
"""

from ._centre import (
    centre,
    column_means,
    gram_rows,
    safe_divide,
    safe_power,
    safe_sqrt,
    shares,
    split_mean,
    standardise,
)
from ._compile import (
    Status,
    closed_form,
    closed_step,
    compiled,
    is_traced,
    lightly_compiled,
    precise,
    promptly_compiled,
    status_of,
    worst,
)
from ._concepts import Concept, Concepts, Layout, as_concepts, indicated, join
from ._host import (
    by_backend,
    epsilon,
    fits_host,
    hosted,
    iterate,
    map_rows,
    masked,
    needed,
    on_host,
    relu,
    repeat_while,
    run_of,
    stays_on_host,
    stop_gradient,
    sum_over,
    to_jax,
    to_numpy,
    using_numpy,
    widest_float,
    xp,
)
from ._indexes import check_aligned
from ._inputs import (
    as_array,
    as_features,
    as_numbers,
    as_scalar,
    as_setting,
    as_settings,
    as_weights,
    cast_like,
    centred,
    check_count,
    check_finite,
    check_range,
    check_weights_count,
    first_row,
    require_concrete,
    require_key,
    seed_of,
    spread_over,
    widen,
)
from ._labels import PADDING, AmbiguousLabelError, Kind, Labels, encode, labels
from ._limits import MOST_ATTACKED_CLASSES, MOST_CLASSES, check_width
from ._origin import FARTHEST, Origin, float64_error, is_wide, less, origin_of
from ._sample import Sample, as_rows, as_sample, checked_concepts, closely_padded, padded
from ._shown import Shown
from ._sources import equal_rows, row_identities, source_codes, with_copies
from ._staging import Private, staging, write_files
from ._sweep import sweep
from ._text import Grid, few, fields, percent, plain, rounded_up, settings_text
from ._threads import Progress, quiet, threads
from ._vmap import in_groups, in_turn, replace_if
from ._warn import warn
from ._words import (
    ANSWERS,
    MISSING_TEXT,
    NUMBER,
    CellError,
    class_key,
    folded,
    is_gap,
    is_number,
    parse_cells,
    shown,
    unfloated,
)
