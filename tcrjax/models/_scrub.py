"""Fit an eraser at each site of a model, and measure what the edits leave of the concept."""

import operator
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tcrjax.core import Progress, check_count, quiet
from tcrjax.erasers import Eraser

from ._batches import STATES
from ._moments import SiteMoments
from ._passes import passes_of
from ._scrubber import METHODS, ORTHOGONAL, Scrubber, site_eraser

CACHE = 2**30
CHECK_MEMORY = 2**32  # bytes for the moments of one pass of the check
# A much lower cap turns the edit onto a stream's massive activations, which the model needs.
LEACE_DEFAULTS = {"shrinkage": True, "max_norm": 16}


def scrub(
    model: Any,
    batches: Iterable[Any],
    sites: Sequence[str] | None = None,
    method: str = "leace",
    *,
    offset: bool | None = None,
    in_turn: bool = True,
    cache: int = CACHE,
    call: Any = None,
    progress: Progress = quiet,
    **options: Any,
) -> Scrubber:
    """Erase a concept inside a model: at each site in turn, as the earlier edits left it.

    A last pass with all edits on then measures what each branch reads. It raises if a linear
    probe gets an R² above 0.001 anywhere on these tokens. The model is not changed.

    Args:
        model: a PyTorch, Flax NNX or Equinox model, or a Linen module after `bind(variables)`.
        batches: yields `(inputs, concept)`. `inputs` are the model's keyword arguments, among
            which `attention_mask` marks padding; or a tuple, or one array. `concept` has a label
            for each token or each sequence, or is a mapping of several such concepts.
        sites: module paths, whose outputs are edited. In PyTorch, "path:input" is the module's
            input, and "path:readers" its output as linear layers alone see it. By default, what
            each branch reads of the residual stream, and the output of a model that has no head.
            In JAX, the output of every norm.
        method: "leace", or "sal" for an orthogonal projection.
        offset: whether an edit may add a constant, which makes it smaller. By default it may,
            except at the model's output, and where a layer has no bias to fold the constant into.
        in_turn: if false, every site is fitted on the unedited model. Then use one at a time,
            with `scrubber.only([site])`.
        cache: the bytes of memory for a PyTorch model's inputs and stream between blocks. The
            rest waits in a temporary folder.
        call: for JAX, `call(model, inputs)` in place of the plain call, or Equinox's `vmap`.
        progress: called with the current step's name, the count done, and the total.
        options: for `tcr.erasers.leace`. Here `shrinkage=True` and `max_norm=16` are the defaults,
            which keep the edit small on other kinds of text. `None` turns either off.

    >>> model, batches = tiny_model
    >>> scrubber = tcr.models.scrub(model, batches)
    >>> tcr.models.trace(scrubber.wrap(model), batches, held_out=False).scores.round(4).tolist()
    [[0.0], [0.0]]
    """
    if method not in METHODS:
        raise ValueError(
            f"`method` must be 'leace' or 'sal' inside a model, but is {method!r}. An edit there "
            "must be linear, and need no label when it is applied. Fit others on the output."
        )
    check_count(cache, "cache", 0)
    total = operator.length_hint(batches)
    options = options if ORTHOGONAL[method] else LEACE_DEFAULTS | options
    passes = passes_of(model, batches, sites, call, stream=not in_turn)
    erasers: dict[str, Eraser] = {}

    def fit(moments: SiteMoments) -> None:
        own = passes.sites[moments.site].takes_offset if offset is None else offset
        with warnings.catch_warnings():  # the check measures what this would warn of
            warnings.filterwarnings("ignore", "Precision was lost")
            erasers[moments.site] = site_eraser(moments.joined(), method, own, **options)

    if in_turn:
        with passes.holding(cache):
            for index, (site, stream) in enumerate(passes.in_turn(erasers)):
                moments = SiteMoments(site, pools=passes.sites[site].obstacle == STATES)
                for done, seen in enumerate(stream):
                    progress(f"fitting {site}", index * total + done, len(passes.sites) * total)
                    moments.add(*seen)
                fit(moments)
            _check(passes, erasers, total, progress)
    else:
        each = [SiteMoments(site, pools=False) for site in passes.sites]
        for done, found in enumerate(passes.unedited()):
            progress("fitting each site alone", done, total)
            for moments in each:
                moments.add(*found[moments.site])
        for moments in each:
            fit(moments)
            moments.require_guard(erasers[moments.site])
    readers = tuple(site.readers for site in passes.sites.values())
    obstacles = tuple(site.obstacle for site in passes.sites.values())
    return Scrubber(tuple(erasers.values()), tuple(erasers), readers, obstacles)


def _check(passes: Any, erasers: Mapping[str, Eraser], total: int, progress: Progress) -> None:
    """Raise if, with all edits on, any reader can still read a concept from the fitting tokens."""
    groups = np.cumsum([8 * eraser.widths[-1] ** 2 for eraser in erasers.values()]) // CHECK_MEMORY
    for group in np.unique(groups):
        sites = [site for site, own in zip(erasers, groups, strict=True) if own == group]
        each: dict[str, SiteMoments] = {}
        for done, found in enumerate(passes.edited(sites)):
            progress("checking the edits", done, total)
            for site, seen in found.items():
                pools = site in erasers and passes.sites[site].obstacle == STATES
                each.setdefault(site, SiteMoments(site, pools)).add(*seen)
        for moments in each.values():
            moments.require_guard()
