"""Match what a user typed against the names of columns."""

import collections
import fnmatch
import itertools
import re
from collections.abc import Iterable, Sequence

from tcrjax.core import few, folded

ROW_INDEX = re.compile(r"unnamed: \d+|__index_level_\d+__")  # as pandas saves its index
MOST_LISTED = 30


def family(name: str) -> str:
    """The pattern that a numbered column shares with its siblings: `f_*` for `f_12`."""
    return re.sub(r"\d+", "*", folded(name))


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that match a pattern, and never a row index. A mark before a name is passed over.

    They keep their order, but numbered ones follow the first of their family, f_2 before f_10.
    """
    wanted = re.compile(fnmatch.translate(folded(pattern)))
    bare = {name: re.sub(r"^\W+", "", folded(name)) for name in names}
    found = [
        name
        for name, own in bare.items()
        if (wanted.match(own) or wanted.match(folded(name))) and not ROW_INDEX.fullmatch(own)
    ]
    place = {own: at for at, own in enumerate(dict.fromkeys(family(bare[n]) for n in found))}
    return sorted(found, key=lambda name: (place[family(bare[name])], in_number_order(bare[name])))


def in_number_order(name: object) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), str(name))


def unnumbered(names: Sequence[str]) -> list[str]:
    """Those that belong to no numbered family."""
    sizes = collections.Counter(map(family, names))
    return [name for name in names if sizes[family(name)] == 1]


def family_pattern(names: Sequence[str]) -> str | None:
    """A pattern for the largest numbered family, which matches nothing else if that can be."""
    for pattern, size in collections.Counter(map(family, names)).most_common(1):
        if size > 1:
            exact = len(matching(names, pattern)) == size
            return pattern if exact else pattern.replace("*", "[0-9]*")
    return None


def listed(names: Iterable[str]) -> str:
    """Names for a message, with each numbered run shortened."""
    parts = []
    for _, group in itertools.groupby(names, family):
        run = [name if name.isprintable() else repr(name) for name in group]
        parts += run if len(run) <= 4 else [*run[:2], "...", run[-1]]
    return few(parts, MOST_LISTED)
