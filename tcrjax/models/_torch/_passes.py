"""Run a PyTorch model over the batches as far as each site, and no block much more than once."""

import contextlib
import itertools
import pickle
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from tcrjax.models._batches import Batch

from ._flow import Site, blocks_of, stream_sites, survey
from ._hooks import Change, editor, evaluating, hooked, module_at, moved, places, read


class Cache:
    """Values by number. Those that do not fit in `room` bytes wait in a temporary folder."""

    def __init__(self, room: int, folder: Path) -> None:
        self.room, self.folder = room, folder
        self.kept: dict[int, bytes | None] = {}

    def __len__(self) -> int:
        return len(self.kept)

    def __setitem__(self, index: int, value: Any) -> None:
        self.room += len(self.kept.get(index) or b"")
        packed = pickle.dumps(value)
        if len(packed) <= self.room:
            self.kept[index], self.room = packed, self.room - len(packed)
        else:
            self.kept[index] = None
            (self.folder / str(index)).write_bytes(packed)

    def __getitem__(self, index: int) -> Any:
        return pickle.loads(self.kept[index] or (self.folder / str(index)).read_bytes())


class TorchPasses:
    """What `scrub` and `trace` need of a PyTorch model."""

    def __init__(
        self, model: Any, batches: Iterator[Batch], sites: Sequence[str] | None, stream: bool
    ) -> None:
        self.model, self.first = model, next(batches)
        self.batches = itertools.chain([self.first], batches)
        self.blocks = [module_at(model, path) for path in blocks_of(model)]
        if sites is None and getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            raise ValueError(
                "An encoder and a decoder have different tokens. Pass `model.get_encoder()`, or "
                "name the encoder's modules with `sites=`."
            )
        with evaluating(model):
            names = stream_sites(model) if sites is None and stream else sites
            self.found = {site.name: site for site in survey(model, self.first.inputs, names)}
        self.sites = list(self.found)

    def readers(self, site: str) -> tuple[str, ...]:
        return tuple(self.found[site].readers)

    def obstacle(self, site: str) -> str:
        return self.found[site].obstacle

    def takes_offset(self, site: str) -> bool:
        """False only if that is all that would keep the edit from folding."""
        readers = (module_at(self.model, path) for path in self.readers(site))
        return bool(self.obstacle(site)) or all(own.bias is not None for own in readers)

    def together(self) -> Iterator[tuple[Batch, dict[str, Any]]]:
        """Each batch with its values at all sites of the unedited model."""
        where = {site: _place(found) for site, found in self.found.items()}
        for batch in self.batches:
            with evaluating(self.model):
                values = read(self.model, batch.inputs, where)
            yield batch, values

    def in_turn(
        self, erasers: dict[str, Any], cache: int
    ) -> Iterator[tuple[str, Iterable[tuple[Batch, Any]]]]:
        """Each site, with each batch's values there. The caller then adds to `erasers`."""
        with tempfile.TemporaryDirectory(prefix="tcrjax-") as folder, evaluating(self.model):
            kept = Cache(cache, Path(folder))
            for index, batch in enumerate(self.batches):  # once, so they may come in any order
                kept[index] = batch._replace(inputs=moved(batch.inputs, "cpu")), None
            resumes, done = self._can_resume(), 0
            edits: dict[str, Change] = {}
            for name, site in self.found.items():
                # What was edited inside the skipped blocks is in the stream that they left.
                active = [own for own in edits if self.found[own].blocks_before[-1] >= done]
                changes = [(at, edits[s]) for s in active for at in places(s, self.readers(s))]
                reached = site.blocks_before[0] if resumes else 0
                yield name, self._advance(kept, site, changes, done, reached)
                edits[name], done = editor(name, erasers[name]), reached

    def _advance(
        self, kept: Cache, site: Site, changes: Any, done: int, reached: int
    ) -> Iterator[tuple[Batch, Any]]:
        for index in range(len(kept)):
            batch, stream = kept[index]
            values, stream = self._resume(batch, stream, site, changes, done, reached)
            if reached > done:
                kept[index] = batch, stream
            yield batch, values

    def _resume(
        self, batch: Batch, stream: Any, site: Site, changes: Any, done: int, reached: int
    ) -> tuple[Any, Any]:
        """A site's values and what left `reached` blocks, from `stream`, which left `done`."""
        left = [stream]

        def keep(_: Any, __: Any, output: Any) -> None:
            left.append(moved(output, "cpu"))

        with contextlib.ExitStack() as stack:
            if done:
                ahead = next(self.blocks[done - 1].parameters(), next(self.model.parameters()))
                stream = moved(stream, ahead.device)
            for block in self.blocks[:done]:
                stack.enter_context(_returning(block, stream))
            stack.enter_context(hooked(self.model, changes))
            if reached > done:
                stack.enter_context(self.blocks[reached - 1].register_forward_hook(keep))
            values = read(self.model, batch.inputs, {site.name: _place(site)})
        return values[site.name], left[-1]

    def _can_resume(self) -> bool:
        """Whether blocks pass nothing on but their output, as tried on the first batch."""
        last = self.found[self.sites[-1]]
        if len(self.sites) == 1 or not (count := last.blocks_before[0]):
            return False
        try:
            plain, stream = self._resume(self.first, None, last, [], 0, count)
            resumed, _ = self._resume(self.first, stream, last, [], count, count)
            torch.testing.assert_close(resumed, plain, equal_nan=True)
        except (AssertionError, RuntimeError, LookupError, TypeError, ValueError):
            warnings.warn(
                "This model cannot be resumed after a block, so the pass to each site starts from "
                "the inputs. The result is the same, but slower.",
                stacklevel=4,
            )
            return False
        return True


def _place(site: Site) -> str:
    return places(site.name, site.readers)[0]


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
