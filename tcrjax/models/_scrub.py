"""Fit an eraser at each site of a model."""

from collections.abc import Iterable, Sequence
from typing import Any

from tcrjax.core import check_count
from tcrjax.erasers import Eraser
from tcrjax.search import Progress, quiet

from ._check import SiteTally, check
from ._passes import count_of, passes_of
from ._scrubber import Scrubber
from ._solve import METHODS, ORTHOGONAL, RESTRAINT, Recipe

CACHE = 2**30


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
        offset: whether an edit may add a constant, which makes it smaller. By default it does,
            unless it would then not fold, for want of a bias, or is of the model's output.
        in_turn: if false, every site is fitted on the unedited model, to be used `only` alone.
        cache: the bytes of memory for a PyTorch model's inputs and stream between blocks. The
            rest waits in a temporary folder.
        call: for JAX, `call(model, inputs)` in place of the plain call, or Equinox's `vmap`.
        progress: is told what is being done, how much is done, and of how much.
        options: for `tcr.erasers.leace`. Here `shrinkage=True` and `max_norm=16` are the defaults,
            which keep the edit small on unlike texts. `None` turns either off.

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
    total, options = count_of(batches), options if ORTHOGONAL[method] else RESTRAINT | options
    passes = passes_of(model, batches, sites, call, stream=not in_turn)
    erasers: dict[str, Eraser] = {}

    def fit(tally: SiteTally) -> None:
        own = passes.takes_offset(tally.site) if offset is None else offset
        erasers[tally.site] = Recipe(method, own, options).fit(*tally.varying().values())

    if in_turn:
        with passes.holding(cache):
            for index, (site, stream) in enumerate(passes.in_turn(erasers)):
                tally = SiteTally(site, passes.is_output(site))
                for done, seen in enumerate(stream):
                    progress(f"fitting {site}", index * total + done, len(passes.sites) * total)
                    tally.add(seen)
                fit(tally)
            check(passes, erasers, total, progress)
    else:
        tallies = [SiteTally(site, pools=False) for site in passes.sites]
        for done, found in enumerate(passes.together()):
            progress("fitting each site alone", done, total)
            for tally in tallies:
                tally.add(found[tally.site])
        for tally in tallies:
            fit(tally)
            tally.require_guard(erasers[tally.site])
    notes = (tuple(map(note, erasers)) for note in (passes.readers, passes.obstacle))
    return Scrubber(tuple(erasers.values()), tuple(erasers), *notes)
