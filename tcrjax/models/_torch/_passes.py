"""Run a PyTorch model over the batches as far as each site, and no block much more than once."""

import contextlib
import itertools
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from tcrjax.models._batches import Batch, Seen

from ._cache import Cache
from ._hooks import Change, Place, editor, evaluating, hooked, moved, places, read
from ._sites import STATES, Site
from ._watched import Watched


class TorchPasses:
    """What `scrub` and `trace` need of a PyTorch model."""

    def __init__(
        self, model: Any, batches: Iterator[Batch], sites: Sequence[str] | None, stream: bool
    ) -> None:
        self.model, first = model, next(batches)
        self.watched = Watched(model, first)
        self.found = {site.name: site for site in self.watched.sites(sites, stream)}
        self.sites, self.modules = list(self.found), self.watched.survey.flow.modules
        self.batches = self.watched.each(itertools.chain([first], batches), self.found.values())
        self.lists = self.watched.survey.blocks()
        self.blocks = [block for own in self.lists for block in own]

    def readers(self, site: str) -> tuple[str, ...]:
        return self.found[site].readers

    def obstacle(self, site: str) -> str:
        return self.found[site].obstacle

    def is_output(self, site: str) -> bool:
        return self.obstacle(site) == STATES

    def takes_offset(self, site: str) -> bool:
        """False if that is all that would keep the edit from folding, and at an output."""
        if self.is_output(site):  # where normalising would turn an offset into each row's length
            return False
        biases = (getattr(self.modules.get(path), "bias", None) for path in self.readers(site))
        return bool(self.obstacle(site)) or all(own is not None for own in biases)

    def together(self) -> Iterator[dict[str, Seen]]:
        """Each batch's values at all sites of the unedited model."""
        where = {name: site.place for name, site in self.found.items()}
        for batch in self.batches:
            with evaluating(self.model):
                values = read(self.model, batch.inputs, list(where.values()))
            yield {name: self.watched.seen(at, values[at], batch) for name, at in where.items()}

    @contextlib.contextmanager
    def holding(self, cache: int) -> Iterator[None]:
        """Keeps the batches for several passes. They are read once, so may come in any order."""
        with tempfile.TemporaryDirectory(prefix="tcrjax-") as folder, evaluating(self.model):
            self.kept = Cache(cache, Path(folder))
            for index, batch in enumerate(self.batches):
                self.kept[index] = batch._replace(inputs=moved(batch.inputs, "cpu")), {}
            self.edits: list[tuple[str, Change]] = []
            yield

    def in_turn(self, erasers: Mapping[str, Any]) -> Iterator[tuple[str, Iterable[Seen]]]:
        """Each site, with each batch's values there. The caller then adds to `erasers`."""
        resumes, done = self._can_resume(), 0
        for name, site in self.found.items():
            reached = self._blocks_before(site) if resumes else 0
            yield name, self._advance(site, done, reached)
            edit, done = editor(name, erasers[name]), reached
            self.edits += [(place, edit) for place in places(name, site.readers)]

    def edited(self, _: Any, sites: Sequence[str]) -> Iterator[dict[str, Seen]]:
        """What the readers of these sites get, in a whole pass with all edits on."""
        where = {name: self.found[name].inputs for name in sites}
        for index in range(len(self.kept)):
            batch, _ = self.kept[index]
            with hooked(self.model, self.edits):
                values = read(self.model, batch.inputs, [*itertools.chain(*where.values())])
            found = {}
            for name, inputs in where.items():
                found[name], *others = (self.watched.seen(at, values[at], batch) for at in inputs)
                for place, (_, own) in zip(inputs[1:], others, strict=True):
                    if not own.flatten().equal(found[name][1].flatten()):
                        found[place] = self.watched.seen(place, values[place], batch)
            yield found

    def _blocks_before(self, site: Site) -> int:
        order = self.watched.survey.order
        return sum(order[block] < order[site.place] for block in self.blocks)

    def _advance(self, site: Site, done: int, reached: int) -> Iterator[Seen]:
        for index in range(len(self.kept)):
            batch, streams = self.kept[index]
            values, streams = self._resume(batch, streams, site, done, reached)
            if reached > done:
                self.kept[index] = batch, streams
            yield self.watched.seen(site.place, values, batch)

    def _resume(
        self, batch: Batch, streams: dict[int, Any], site: Site, done: int, reached: int
    ) -> tuple[Any, dict[int, Any]]:
        """A site's values, and the streams after `reached` blocks, from those after `done`."""
        left, skipped = dict(streams), set(self.blocks[:done])
        with contextlib.ExitStack() as stack:
            for index, paths in enumerate(self.lists):
                if behind := [self.modules[path] for path in paths if path in skipped]:
                    stream = moved(streams[index], next(behind[-1].parameters()).device)
                    for block in behind:
                        stack.enter_context(_returning(block, stream))
                for path in [own for own in paths if own in self.blocks[done:reached]][-1:]:

                    def keep(_: Any, __: Any, output: Any, index: int = index) -> None:
                        left[index] = moved(output, "cpu")

                    stack.enter_context(self.modules[path].register_forward_hook(keep))
            # What was edited in the skipped blocks is in the stream that they left.
            inside = tuple(f"{path}." for path in skipped)
            active = [
                own for own in self.edits if not f"{Place.of(own[0]).path}.".startswith(inside)
            ]
            stack.enter_context(hooked(self.model, active))
            return read(self.model, batch.inputs, [site.place])[site.place], left

    def _can_resume(self) -> bool:
        """Whether blocks pass nothing on but their output, as tried on the first batch."""
        last, batch = self.found[self.sites[-1]], self.watched.first
        if len(self.sites) == 1 or not (count := self._blocks_before(last)):
            return False
        try:
            plain, streams = self._resume(batch, {}, last, 0, count)
            resumed, _ = self._resume(batch, streams, last, count, count)
            pickle.dumps(streams)
            torch.testing.assert_close(resumed, plain, equal_nan=True)
        except (AssertionError, AttributeError, RuntimeError, LookupError, TypeError, ValueError):
            return False
        return True


@contextlib.contextmanager
def _returning(block: torch.nn.Module, output: Any) -> Iterator[None]:
    own = vars(block).get("forward")  # as `accelerate` sets
    block.forward = lambda *_, **__: output
    try:
        yield
    finally:
        del block.forward
        if own:
            block.forward = own
