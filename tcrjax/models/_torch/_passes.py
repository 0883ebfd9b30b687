"""Run a PyTorch model over batches: as far as each site, or to its output under an edit."""

import contextlib
import itertools
import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from tcrjax.models._batches import Activations, Batch, Site, for_tokens
from tcrjax.models._streams import union

from ._cache import Cache
from ._flow import Flow
from ._hooks import (
    OUTPUT,
    READERS,
    Change,
    Place,
    editor,
    evaluating,
    hooked,
    module_lookup,
    moved,
    on_device,
    places,
    read,
    run,
)
from ._sites import SiteFinder
from ._tokens import DECODER, TokenOrder


class WatchedModel:
    """A model as a pass over the `first` batch showed it: its sites, and the tokens of each."""

    def __init__(self, model: Any, first: Batch) -> None:
        self.model, self.tokens = model, TokenOrder(model)
        self.first = self.tokens.sample(self.tokens.prepared(first))
        inputs = on_device(model, self.first.inputs)
        data, main = self.tokens.data(inputs), self.tokens.main(inputs)
        self.lacks_targets = self.tokens.has_decoder and True not in main
        try:
            with evaluating(model):
                flow = Flow(model, inputs, data)
        except ValueError:
            self._require_targets()
            raise
        is_text = main.get(False) in ("input_ids", "inputs_embeds")
        texts = list(main.values()) if is_text else []
        self.finder = SiteFinder(flow, texts, {math.prod(data[name].shape[:2]) for name in texts})
        self.decoder = union(flow.sources[own] for own in data if self.tokens.is_decoders(own))

    def _require_targets(self) -> None:
        if self.lacks_targets:
            raise ValueError(
                "The model's decoder has no tokens. Add `labels` or `decoder_input_ids` to the "
                "inputs, or `targets=` to `TextBatches`. Or pass only `model.get_encoder()`."
            )

    def find_sites(self, names: Sequence[str] | None, stream: bool) -> list[Site]:
        """The named sites; by default the residual `stream`, or else what each branch reads."""
        if names is not None:
            return self.finder.named([self._plain(name) for name in names])
        self._require_targets()
        pooled = not any(map(for_tokens, self.first.concept.values()))
        return self.finder.stream() if stream else self.finder.branches(pooled)

    def _plain(self, name: str) -> str:
        """Without the path of any wrapper."""
        module, modules = module_lookup(self.model)(name), self.finder.flow.modules
        if (place := Place.of(name)).path in modules:
            return name
        path = next((path for path, own in modules.items() if own is module), "")
        return str(place._replace(path=path)) + (READERS if name.endswith(READERS) else "")

    def last_state(self) -> str:
        """The last hidden state that has labels: a decoder's, or else its encoder's."""
        concept = self.first.concept
        labelled = all(
            name.startswith(DECODER) or DECODER + name in concept or not for_tokens(own)
            for name, own in concept.items()
        )
        return self.finder.last_state(0 if labelled else self.decoder.carried)

    def each(self, batches: Iterable[Batch], sites: Iterable[Site]) -> Iterator[Batch]:
        """The batches prepared for the model. The first ones show the token order at the sites."""
        where = [place for site in sites for place in (site.place, *site.inputs)]
        if self.finder.flow.streams.sums:  # by there, a change has spread along its sequence
            where.append(self.finder.last_state())
        shapes = {place: self.finder.marks[place].shape for place in where}
        for batch in itertools.chain([self.first], map(self.tokens.prepared, batches)):
            if not self.tokens.order_found:
                with evaluating(self.model):
                    self.tokens.find_order(batch, shapes, later=batch is not self.first)
            if batch is not self.first:
                yield batch

    def values(
        self, batch: Batch, where: Sequence[str], edits: Sequence[tuple[str, Change]] = ()
    ) -> dict[str, Activations]:
        """The values at some places of the edited model, from a pass that ends at the last."""
        with evaluating(self.model), hooked(self.model, edits):
            found = read(self.model, batch.inputs, where)
        return {place: self.seen(place, values, batch) for place, values in found.items()}

    def seen(self, place: str, values: Any, batch: Batch) -> Activations:
        decoder = self.finder.marks[place].lineage.ancestors & self.decoder.carried
        return self.tokens.arranged(place, values, batch, bool(decoder))


class TorchPasses(WatchedModel):
    """What `scrub` and `trace` need of a PyTorch model. No block runs much more than once."""

    def __init__(
        self, model: Any, batches: Iterator[Batch], sites: Sequence[str] | None, stream: bool
    ) -> None:
        super().__init__(model, first := next(batches))
        self.sites = {site.name: site for site in self.find_sites(sites, stream)}
        self.batches = self.each(itertools.chain([first], batches), self.sites.values())
        self.modules, self.lists = self.finder.flow.modules, self.finder.blocks()
        self.blocks = [block for own in self.lists for block in own]

    def unedited(self) -> Iterator[dict[str, Activations]]:
        """Each batch's values at all sites."""
        for batch in self.batches:
            found = self.values(batch, [site.place for site in self.sites.values()])
            yield {name: found[site.place] for name, site in self.sites.items()}

    @contextlib.contextmanager
    def holding(self, cache: int) -> Iterator[None]:
        """Keeps the batches for several passes. They are read once, so may come in any order."""
        with tempfile.TemporaryDirectory(prefix="tcrjax-") as folder, evaluating(self.model):
            self.kept = Cache(cache, Path(folder))
            for index, batch in enumerate(self.batches):
                self.kept[index] = batch._replace(inputs=moved(batch.inputs, "cpu")), {}
            self.edits: list[tuple[str, Change]] = []
            yield

    def in_turn(self, erasers: Mapping[str, Any]) -> Iterator[tuple[str, Iterable[Activations]]]:
        """Each site, with each batch's values there. The caller then adds to `erasers`."""
        resumes, done = self._can_resume(), 0
        for name, site in self.sites.items():
            reached = self._blocks_before(site) if resumes else 0
            yield name, self._advance(site, done, reached)
            edit, done = editor(name, erasers[name]), reached
            self.edits += [(place, edit) for place in places(name, site.readers)]

    def edited(self, sites: Sequence[str]) -> Iterator[dict[str, Activations]]:
        """What the readers of these sites get, in a whole pass with all edits on."""
        where = {name: self.sites[name].inputs for name in sites}
        for index in range(len(self.kept)):
            seen = self.values(self.kept[index][0], [*itertools.chain(*where.values())], self.edits)
            found = {}
            for name, (first, *others) in where.items():
                found[name], flat = seen[first], seen[first][1].flatten()
                found |= {at: seen[at] for at in others if not seen[at][1].flatten().equal(flat)}
            yield found

    def _blocks_before(self, site: Site) -> int:
        order = self.finder.order
        return sum(order[block] < order[site.place] for block in self.blocks)

    def _advance(self, site: Site, done: int, reached: int) -> Iterator[Activations]:
        for index in range(len(self.kept)):
            batch, streams = self.kept[index]
            values, streams = self._resume(batch, streams, site, done, reached)
            if reached > done:
                self.kept[index] = batch, streams
            yield self.seen(site.place, values, batch)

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
        last, batch = [*self.sites.values()][-1], self.first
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


class TorchOutputs(WatchedModel):
    """What `effects` needs of a PyTorch model. Logits stay on its device."""

    exp = staticmethod(torch.exp)

    def __init__(self, model: Any, batches: list[Batch], output: str | None) -> None:
        super().__init__(model, batches[0])
        self.output, self.has_decoder = output, self.tokens.has_decoder
        self.causal = getattr(self.tokens.inner, "can_generate", bool)()
        known = output is not None or self.finder.flow.streams.sums
        names = [output or self.last_state()] if known else []
        self.batches = list(self.each(batches, self.find_sites(names, stream=False)))

    def prepare(self, scrubber: Any) -> Any:
        return scrubber._changes()

    def predictions(self, edit: Any, inputs: Any) -> tuple[torch.Tensor, bool]:
        """Logits if the model has them, and whether it has."""
        inputs = tree_map_only(np.ndarray, torch.as_tensor, inputs)
        with evaluating(self.model), hooked(self.model, edit):
            output = run(self.model, inputs)
        if isinstance(output, torch.Tensor):
            _, output = self.seen(OUTPUT, output, Batch(inputs, {}))
            if self.finder.marks[OUTPUT].lineage.carried & self.finder.skip_path:  # it has no head
                return output.float(), False
        logits = output if isinstance(output, torch.Tensor) else getattr(output, "logits", None)
        if logits is not None:
            # One column is a score, which a softmax would hide.
            return (logits, True) if logits.shape[-1] > 1 else (logits.float(), False)
        if (states := getattr(output, "last_hidden_state", None)) is not None:
            return states.float(), False
        raise ValueError("The model must return a tensor, `logits` or `last_hidden_state`.")

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return logits.float().log_softmax(-1)

    def states(self, edit: Any, batch: Batch) -> tuple[str, Activations]:
        """The site that is attacked, and its values."""
        (site,) = self.find_sites([self.output or self.last_state()], stream=False)
        batch, values = self.values(batch, [site.place], edit)[site.place]
        return site.name, (batch, values.float().numpy())
