"""A PyTorch model as one pass showed it: its sites, and the tokens of each."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tcrjax.models._batches import Activations, Batch, Site, for_tokens
from tcrjax.models._streams import union

from ._flow import Flow
from ._hooks import READERS, Change, Place, evaluating, hooked, module_lookup, on_device, read
from ._sites import SiteFinder
from ._tokens import DECODER, TokenOrder


class WatchedModel:
    """Watches a pass over the `first` batch."""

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
