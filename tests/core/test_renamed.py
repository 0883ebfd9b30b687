import inspect

import jax
import pytest

import tcrjax as tcr
from tcrjax.core import renamed
from tests.rows import correlated

FEATURES, CONCEPT, *_ = correlated()
KEY = jax.random.key(0)


def test_an_old_keyword_works_but_is_not_shown():
    @renamed(rank="keep")
    def method(features, *, keep=1):
        return keep

    assert (method(0), method(0, rank=2), method(0, keep=3)) == (1, 2, 3)
    assert list(inspect.signature(method).parameters) == ["features", "keep"]
    with pytest.raises(ValueError, match="`rank` is the old name of `keep`"):
        method(0, rank=2, keep=2)


def test_level_is_significance():
    old, new = (
        tcr.audit.dimensions(FEATURES, CONCEPT, key=KEY, **{name: 0.25})
        for name in ("level", "significance")
    )
    assert old.level == old.significance == new.significance == 0.25


def test_standardise_is_standardize():
    old, new, default = (
        tcr.audit.fresh_attacker(tcr.erasers.leace, FEATURES, CONCEPT, key=KEY, draws=0, **options)
        for options in ({"standardise": False}, {"standardize": False}, {})
    )
    assert old.auroc == new.auroc != default.auroc


def test_ranks_are_depths():
    def shrink(features, concept, keep):
        return lambda rows: rows * (1 - keep / 100)

    old, new = (
        tcr.audit.equivariance(shrink, FEATURES, CONCEPT, key=KEY, maps=1, **{name: [2, 3]})
        for name in ("ranks", "depths")
    )
    assert old.ranks.tolist() == new.depths.tolist() == [0, 2, 3]
    assert old.standardised is new.standardized is False
