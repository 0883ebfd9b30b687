"""Fit an eraser at each site of a model."""

from collections.abc import Iterable, Sequence
from typing import Any

from tcrjax.core import check_count
from tcrjax.erasers import Eraser, Progress, quiet

from ._batches import rows_at
from ._passes import count_of, passes_of
from ._scrubber import Scrubber
from ._solve import METHODS, ORTHOGONAL, RESTRAINT, Recipe
from ._tally import Tally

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

    With all edits active, no site then has any covariance with the concept on these tokens.
    The model is not changed.

    Args:
        model: a PyTorch, Flax NNX or Equinox model, or a Linen module after `bind(variables)`.
        batches: yields `(inputs, concept)`. `inputs` are the model's keyword arguments, among
            which `attention_mask` marks padding; or a tuple, or one array. `concept` has a label
            for each token or each sequence, or is a mapping of several such concepts.
        sites: module paths, whose outputs are edited. In PyTorch, "path:input" is the module's
            input, and "path:readers" its output as linear layers alone see it. By default, what
            each branch of each block reads; in JAX, the output of every norm.
        method: "leace", or "sal" for an orthogonal projection.
        offset: whether an edit may add a constant, which makes it smaller. By default it does,
            unless it would then not fold, for want of a bias.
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

    def fit(site: str, tally: Tally) -> None:
        own = passes.takes_offset(site) if offset is None else offset
        erasers[site] = Recipe(method, own, options).fit(tally)

    if in_turn:
        for index, (site, stream) in enumerate(passes.in_turn(erasers, cache)):
            tally = Tally()
            for done, (batch, values) in enumerate(stream):
                progress(f"fitting {site}", index * total + done, len(passes.sites) * total)
                tally.add(*rows_at(site, values, batch)[:2])
            fit(site, tally)
    else:
        tallies = {site: Tally() for site in passes.sites}
        for done, (batch, found) in enumerate(passes.together()):
            progress("fitting each site alone", done, total)
            for site, tally in tallies.items():
                tally.add(*rows_at(site, found[site], batch)[:2])
        for site, tally in tallies.items():
            fit(site, tally)
    notes = (tuple(map(note, erasers)) for note in (passes.readers, passes.obstacle))
    return Scrubber(tuple(erasers.values()), tuple(erasers), *notes)
