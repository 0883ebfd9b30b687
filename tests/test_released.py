"""Every released name, argument, default, field and flag works, or CHANGELOG.md says what to do."""

import json
from pathlib import Path

import pytest

from tests.released import interface, public

RELEASES = sorted((Path(__file__).parent / "data").glob("interface-*.json"))
# Each change since the last release, by the word under which the changelog has it.
CHANGED = {
    "copies": [
        *(f"{name}(copies=True)" for name in ("fit", "scorecard", "evaluation.scorecard")),
        *(f"{name} --copies=True" for name in ("erase", "check", "compare", "audit")),
    ],
    "score_val": ["scorecard(score_val=True)", "evaluation.scorecard(score_val=True)"],
    "--score-val": ["check --test-only=False"],
    "--method tcr-dis+leace": ["erase --method=None"],
    'ConceptEraser("leace")': ["sklearn.ConceptEraser(method='leace')"],
    "erase_y": ["sklearn.ConceptEraser(erase_y=None)"],
    "--score mse": ["describe --score=mse"],
    "within_budget": [
        "erasers.Erasure: the order of its arguments",
        "erasers.Erasure(within_budget=None)",
        "erasers.Erasure within_budget",
    ],
    "balanced_accuracy": ["evaluation.Head(balanced_accuracy=required)"],
    "surprises": ["Encoding surprises"],
}


def breaks(released, now, old_names):
    for name, before in released["arguments"].items():
        after = now["arguments"].get(name)
        if after is None:
            yield name
            continue
        for old, new in old_names.get(name, {}).items():
            before = [own.replace(f"{old}=", f"{new}=") for own in before]
        by_position = [
            [own.split("=")[0] for own in side if own[0] != "*"] for side in (before, after)
        ]
        if by_position[0] != by_position[1][: len(by_position[0])]:
            yield f"{name}: the order of its arguments"
        kept, known = (
            {own.lstrip("*") for own in after},
            {own.lstrip("*").split("=")[0] for own in before},
        )
        lost = {own.lstrip("*") for own in before} - kept
        added = {
            own for own in kept if own.endswith("=required") and own.split("=")[0] not in known
        }
        yield from (f"{name}({own})" for own in lost | added)
    for part in ("members", "commands"):
        for name, before in released[part].items():
            yield from (f"{name} {own}" for own in set(before) - set(now[part].get(name, ())))


@pytest.mark.parametrize("path", RELEASES, ids=lambda path: path.stem)
def test_nothing_released_is_lost(path):
    old_names = {
        name: getattr(value, "old_names", None) or getattr(value.__init__, "old_names", {})
        for name, value in public()
    }
    changelog = (Path(__file__).parent.parent / "CHANGELOG.md").read_text("utf-8")
    known = {own for word, changes in CHANGED.items() if word in changelog for own in changes}
    assert set(breaks(json.loads(path.read_bytes()), interface(), old_names)) == known


def test_a_loss_is_noticed():
    released = json.loads(RELEASES[0].read_bytes())
    now = json.loads(RELEASES[0].read_bytes())
    now["arguments"]["describe"].reverse()
    now["arguments"]["edit"].pop()
    now["members"]["TCR"].remove("diagram")
    now["commands"]["erase"].pop()
    assert len(list(breaks(released, now, {}))) == 4
