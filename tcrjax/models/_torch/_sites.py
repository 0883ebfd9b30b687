"""From the flow of a pass to the places that are edited, and to what reads each."""

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import torch

from tcrjax.models._batches import POOLED, STATES, Site
from tcrjax.models._streams import Lineage, union

from ._flow import Flow, Product
from ._hooks import INPUT, OUTPUT, READERS, Place, places

NAME_SITES = "Name the modules to edit with `sites=`."


def is_linear(module: Any) -> bool:
    """A plain linear layer, or GPT-2's, whose weight is transposed; with or without adapters."""
    module = getattr(module, "base_layer", module)
    plain = type(module).forward is torch.nn.Linear.forward or type(module).__name__ == "Conv1D"
    return plain and "weight" in dict(module.named_parameters(recurse=False))


class SiteFinder:
    """Finds sites in a `Flow`. `texts` names any inputs of tokens, and `counts` their sizes."""

    def __init__(self, flow: Flow, texts: Collection[str], counts: Collection[int]) -> None:
        self.flow, self.marks, self.counts = flow, flow.marks, counts
        self.text = union(flow.sources[name] for name in texts).ancestors
        self.order = {place: index for index, place in enumerate(self.marks)}
        self.skip_path = union(flow.streams.sums).carried
        self.read_by: dict[str, list[Product]] = {}
        for product in flow.products:
            for place in product.places:
                self.read_by.setdefault(place, []).append(product)

    def is_text(self, lineage: Lineage) -> bool:
        """False for the other side of a multimodal model."""
        return not self.text or bool(lineage.ancestors & self.text)

    def rows(self, place: str) -> int:
        return math.prod(self.marks[place].shape[:-1])

    def blocks(self) -> list[list[str]]:
        """The members of each list of modules along which a stream runs."""
        lists: list[list[str]] = []
        ran: list[list[str]] = []
        for path, module in self.flow.modules.items():
            inside = any(path.startswith(f"{block}.") for own in lists for block in own)
            if isinstance(module, torch.nn.ModuleList) and not inside:
                members = [f"{path}.{index}" for index in range(len(module))]
                if members := [own for own in members if self._is_block(own)]:
                    ran.append(members)
                    carried = self.marks[members[0]].lineage.carried
                    if carried & self.marks[members[0] + INPUT].node:
                        lists.append(members)
        found = lists or sorted(ran, key=self._size)[-1:]
        return sorted(found, key=lambda own: self.order[own[0]])

    def _is_block(self, path: str) -> bool:
        once = self.flow.runs[path] == self.flow.runs[path + INPUT] == 1
        weighty = any(own.ndim > 1 for own in self.flow.modules[path].parameters())
        return once and weighty and self.is_text(self.marks[path].lineage)

    def _size(self, paths: Sequence[str]) -> int:
        return sum(own.numel() for path in paths for own in self.flow.modules[path].parameters())

    def stream(self) -> list[Site]:
        """What enters the first block, and what leaves each."""
        if not (lists := self.blocks()):
            raise ValueError(f"The model has no list of blocks that each run once. {NAME_SITES}")
        return self.named([name for own in lists for name in (own[0] + INPUT, *own)])

    def named(self, names: Sequence[str]) -> list[Site]:
        return sorted(map(self._site, names), key=lambda site: self.order[site.place])

    def branches(self, pooled: bool) -> list[Site]:
        """What each branch reads, and the outputs that are the model's product."""
        if self.flow.unseen:
            raise ValueError(
                f"A kernel outside PyTorch gives {self.flow.unseen} its values, so what reads the "
                "residual stream cannot be seen. Turn off fused kernels, or name `sites=`."
            )
        groups: dict[str, list[Product]] = {}
        for product in self.flow.products:
            if product.node in self.flow.streams.readers and self.is_text(product.operand):
                groups.setdefault((*product.places, product.path)[0], []).append(product)
        if not groups:
            raise ValueError(
                f"The model has no branch that adds to a residual stream. {NAME_SITES}"
            )
        names: list[str] = []
        for group in groups.values():
            names += self._guards(group, names)
        outputs = self._outputs(pooled)
        sites = self.named(list(dict.fromkeys([*names, *outputs])))
        # An edit of a linear layer's output folds into that layer.
        return [
            own._replace(obstacle=outputs[own.name], inputs=(*own.inputs, own.name))
            if own.name in outputs and own.readers != (own.name,)
            else own
            for own in sites
        ]

    def _guards(self, group: list[Product], earlier: Sequence[str]) -> list[str]:
        """Sites that between them guard these readers of one value, and leave the skip path."""
        shared = [own for own in group[0].places if all(own in other.places for other in group)]
        if name := next(filter(self._can_edit, shared), None):
            return [name]
        editable = [next(filter(self._can_edit, own.places), None) for own in group]
        if None not in editable:
            if shared and all(is_linear(self.flow.modules[own.path]) for own in group):
                return [shared[0] + READERS]
            return list(dict.fromkeys(filter(None, editable)))
        # An expert may get its tokens scaled, from a site that guards them all.
        product = group[editable.index(None)]
        routed = product.places and not any(map(self._has_tokens, product.places))
        guarded = (self.marks[own].node for own in earlier if own in self.marks)
        if routed and any(node & product.operand.carried for node in guarded):
            return []
        raise ValueError(
            f"{product.path or 'The model'} {self._why_unguarded(product)}. {NAME_SITES}"
        )

    def _has_tokens(self, place: str) -> bool:
        return not self.counts or self.rows(place) in self.counts

    def _can_edit(self, place: str) -> bool:
        off_path = not self.marks[place].node & self.skip_path
        return off_path and self.flow.runs[place] == 1 and self._has_tokens(place)

    def _why_unguarded(self, product: Product) -> str:
        if not product.places:
            return "reads the residual stream in a form that no module takes as rows of tokens"
        if all(self.marks[own].node & self.skip_path for own in product.places):
            return (
                "reads the skip path itself, and no module before it gets a copy with rows to edit"
            )
        if (runs := self.flow.runs[last := product.places[-1]]) > 1:
            return f"runs {runs} times in a pass, and one edit cannot guard them all"
        return (
            f"reads {self.rows(last)} rows for {' or '.join(map(str, sorted(self.counts)))} "
            "tokens, so their labels are unknown"
        )

    def _outputs(self, pooled: bool) -> dict[str, str]:
        """Each output that is a representation and no prediction, at its first place."""
        outputs = self.flow.outputs
        if any(str(key).endswith("logits") for key in outputs):
            return {}
        found: dict[str, str] = {}
        for key, value in outputs.items():
            if key in (None, "last_hidden_state"):
                kind, wanted = STATES, key is not None or value.lineage.carried & self.skip_path
            else:
                kind, wanted = POOLED, pooled and key.endswith(("pooler_output", "_embeds"))
            if wanted and self.is_text(value.lineage):
                last = value.places[-1]
                same = (own for own in self.marks[last].earlier if self.flow.runs[own] == 1)
                name = next((own for own in same if self.rows(own) == self.rows(last)), last)
                if pooled or self._has_tokens(name):
                    found.setdefault(name, kind)
        return found

    def last_state(self, without: int = 0) -> str:
        """The last place that holds a stream, among those that do not descend from `without`."""
        sums = [own for own in self.flow.streams.sums if not own.ancestors & without]
        if not (sums := list(filter(self.is_text, sums))):
            return self.stream()[-1].name
        holding = [
            place
            for place, mark in self.marks.items()
            if mark.lineage.carried & sums[-1].carried == sums[-1].carried
            and not mark.lineage.ancestors & without
            and self.flow.runs[place] == 1
        ]
        whole = [own for own in holding if self.rows(own) == self.rows(holding[0])]
        return (whole or [self.stream()[-1].name])[-1]

    def _site(self, name: str) -> Site:
        place = str(at := Place.of(name))
        if (runs := self.flow.runs[place]) != 1 and not (runs and name.endswith(READERS)):
            raise ValueError(
                f"The site {name!r} runs {runs} times in a forward pass, and a site must run once. "
                "Name another module with `sites=`."
            )
        products = self.read_by.get(place, [])
        nearest = (
            [
                own
                for own in product.places
                if self.flow.runs[own] == 1 and self._same_rows(own, place)
            ]
            for product in products
        )
        inputs = tuple(dict.fromkeys(own[-1] for own in nearest if own)) or (place,)
        name, obstacle = place + READERS if name.endswith(READERS) else place, ""
        if name.endswith(READERS):
            layers = [self._layer(own.path) for own in products]
            readers = tuple(dict.fromkeys(o for o in layers if is_linear(self.flow.modules[o])))
            if not readers:
                raise ValueError(f"No linear layer reads {name!r}. Drop {READERS!r}.")
            inputs = tuple(own + INPUT for own in readers)
            for own in inputs:
                self._site(own)  # each must run once
        elif at.side == OUTPUT and is_linear(self.flow.modules[at.path]):
            readers = (place,)  # it folds into the layer that writes it
        else:
            readers, obstacle = self._readers(place, products)
        biases = (getattr(self.flow.modules.get(path), "bias", None) for path in readers)
        has_biases = all(bias is not None for bias in biases)
        return Site(name, places(name, readers)[0], obstacle, readers, inputs, has_biases)

    def _same_rows(self, place: str, other: str) -> bool:
        first, second = self.marks[place], self.marks[other]
        return first.shape.numel() == second.shape.numel() and not first.picked

    def _layer(self, path: str) -> str:
        """An adapter counts as the layer that it is merged into."""
        parts = path.split(".")
        above = (".".join(parts[:end]) for end in range(1, len(parts)))
        return next((own for own in above if hasattr(self.flow.modules[own], "base_layer")), path)

    def _readers(self, place: str, products: list[Product]) -> tuple[tuple[str, ...], str]:
        others = [self.flow.others[place]] if place in self.flow.others else []
        for key, value in self.flow.outputs.items():
            if place in value.places and not str(key).startswith(("encoder_", "hidden_")):
                others.append("the model's output")
        readers: dict[str, None] = {}
        weights = {own.weight: own.path for own in products}
        for weight, path in (weights | self._unreached(weights, others)).items():
            layer, uses = self._layer(path), self.flow.uses.get(weight.partition("[")[0], ())
            shared = any(place not in own for own in uses)
            if layer != path:  # an adapter may use its weights in other ways, and merging ends that
                shared = self.flow.runs[layer] > 1
            if not weight:
                others.append(f"{path}, whose weights are no plain matrix")
            elif shared:
                others.append(f"{layer}, which has other inputs")
            readers[layer if is_linear(self.flow.modules[layer]) else weight or path] = None
        if others:
            return tuple(readers), f"its values also go to {others[0]}"
        return tuple(readers), "" if readers else "no linear layer reads it"

    def _unreached(self, weights: dict[str, str], others: list[str]) -> dict[str, str]:
        """Readers that this batch did not reach, such as an expert that got no token."""
        if not weights:
            return {}
        levels = zip(*(self._layer(own).split(".") for own in weights.values()), strict=False)
        common = itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)
        scope, found = ".".join(parts[0] for parts in common), {}
        axes = {_pattern(own.partition("[")[0]): own[own.find("[") :] for own in weights}
        named = dict(self.flow.modules[scope].named_parameters(scope))
        used = {_pattern(name) for name, own in named.items() if not self.flow.is_idle(own)}
        for name, own in named.items():
            name = name.replace("._orig_mod", "")
            path = name.rpartition(".")[0]
            if own.ndim < 2 or not self.flow.is_idle(own) or self._layer(path) != path:
                continue
            if _pattern(name) in axes:
                found[name + axes[_pattern(name)]] = path
            elif _pattern(name) not in used:
                others.append(f"{path}, perhaps: the first batch did not run it")
        return found


def _pattern(name: str) -> str:
    """The same for all members of a list of modules."""
    return re.sub(r"(?<=\.)(expert_)?\d+(?=\.)", "*", name)
