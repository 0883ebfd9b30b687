"""Data frames: columns by name, rows by index, and text."""

import re

import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import tcrjax as tcr
from tcrjax.datasets import as_dataset
from tcrjax.frames import Column, Encoding
from tests.oracles import leace_map, r_squared
from tests.rows import census, correlated

X, CONCEPT, TASK, SPLIT = correlated()
FRAME = pd.DataFrame(X, columns=list("abcd"))
ERASED = leace_map(X, CONCEPT)(X)
PEOPLE = census()
TABLE, MALE = PEOPLE.drop(columns=["sex", "rich"]), (PEOPLE.sex == "Male").to_numpy(int)
KEY = jax.random.key(0)


def test_columns_are_matched_by_name_also_after_saving(tmp_path):
    tcr.save(tmp_path / "e.safetensors", tcr.erasers.leace(FRAME, CONCEPT))
    eraser, turned = tcr.load(tmp_path / "e.safetensors"), FRAME[list("dcba")]
    for given in (turned, turned.assign(e="x"), turned.rename(columns=str.upper), pa.table(turned)):
        assert_allclose(eraser(given), ERASED, atol=1e-4)
    for nameless in (X, pd.DataFrame(X)):
        assert_allclose(eraser(nameless), ERASED, atol=1e-4)
    assert r_squared(eraser(turned.to_numpy()), CONCEPT) > 0.1  # which position alone would leave
    for other in (FRAME.rename(columns={"b": "z"}), FRAME.add_prefix("x")):
        with pytest.raises(ValueError, match=r"lacks the columns .*b"):
            eraser(other)
    numbered = tcr.erasers.leace(pd.DataFrame(X), CONCEPT)
    assert_allclose(numbered(pd.DataFrame(X)[[3, 2, 1, 0]]), ERASED, atol=1e-4)
    assert_allclose(numbered(FRAME), ERASED, atol=1e-4)


def test_one_row_as_a_series_is_matched_by_name_too():
    eraser, of_text = tcr.erasers.leace(FRAME, CONCEPT), tcr.erasers.leace(TABLE, MALE)
    for row in (FRAME.iloc[3], FRAME.iloc[3][::-1], pd.Series(X[3])):
        assert_allclose(eraser(row), ERASED[3], atol=1e-4)
    assert_allclose(of_text(PEOPLE.iloc[3][::-1]), of_text(TABLE)[3], atol=1e-4)
    assert_allclose(eraser(pd.Series(list(X))), ERASED, atol=1e-4)
    with pytest.raises(ValueError, match="lacks the columns a,"):
        eraser(FRAME.iloc[3].rename({"a": "z"}))


def test_whatever_is_fitted_on_a_frame_keeps_its_names():
    turned, summary = FRAME[list("dcba")], tcr.moments(FRAME, CONCEPT)
    first = tcr.erasers.leace(FRAME, CONCEPT)
    for transform in (
        tcr.erasers.leace(tcr.moments(X, CONCEPT).merge(summary)),
        tcr.erasers.pca(FRAME, 3),
        first.followed_by(tcr.erasers.leace(first(FRAME), TASK)),
        tcr.edit(FRAME, CONCEPT, tcr.erase(0), key=KEY, steps=50).transform,
    ):
        assert (transform(turned) == transform(X)).all()
    with pytest.raises(ValueError, match="their order"):
        summary.merge(tcr.moments(turned, CONCEPT))
    recovered = tcr.transfer.recoverability(FRAME, X[:, 0], turned, X[:, 0])
    assert recovered == pytest.approx(1, abs=1e-4)


def test_validation_rows_are_read_as_the_fitting_rows_are():
    @tcr.erasers.catalogued("idle")
    def idle(features, concept, validation=None):
        return validation[0]

    del tcr.erasers.CATALOGUE["idle"]
    assert (idle(FRAME, CONCEPT, validation=(FRAME[list("dcba")], CONCEPT)) == X).all()


SHUFFLED = pd.Series(CONCEPT).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: tcr.describe(FRAME, SHUFFLED),
        lambda: tcr.describe(X, {"a": pd.Series(TASK), "b": SHUFFLED}),
        lambda: tcr.describe(FRAME, tcr.labels(SHUFFLED)),
        lambda: tcr.moments(FRAME, CONCEPT, weights=SHUFFLED + 1),
        lambda: tcr.erasers.leace(FRAME, CONCEPT, given=SHUFFLED),
        lambda: tcr.erasers.inlp(X, CONCEPT, validation=(FRAME, SHUFFLED)),
        lambda: tcr.fit("leace", FRAME, SHUFFLED),
        lambda: tcr.compare(["leace"], FRAME, CONCEPT, task=SHUFFLED),
        lambda: tcr.scorecard(FRAME, FRAME[::-1], CONCEPT),
        lambda: tcr.audit.examine("leace", FRAME, SHUFFLED),
        lambda: tcr.audit.dimensions(FRAME, SHUFFLED, key=KEY),
        lambda: tcr.evaluation.evaluate(FRAME, SHUFFLED, task=TASK, split=SPLIT),
        lambda: tcr.evaluation.certify(pd.Series(TASK), SHUFFLED),
        lambda: tcr.evaluation.linear_cka(FRAME, FRAME[::-1]),
        lambda: tcr.models.TextBatches(None, FRAME.a.astype(str), SHUFFLED),
        lambda: tcr.models.TextBatches(None, FRAME.a.astype(str), SHUFFLED.to_frame("a")),
        lambda: tcr.transfer.loss(
            tcr.transfer.init_bank(200, 4, 1), FRAME, SHUFFLED, tcr.describe(X, CONCEPT)
        ),
    ],
)
def test_rows_whose_indexes_differ_are_never_paired(call):
    with pytest.raises(ValueError, match=r"different indexes: row 0 is \d+ in one"):
        call()


def test_rows_whose_indexes_agree_are():
    found = tcr.describe(FRAME.loc[SHUFFLED.index], tcr.labels(SHUFFLED))
    assert_allclose(found.scores, [r_squared(X, CONCEPT)], 1e-4)


def test_text_is_encoded_as_pandas_would_and_saved(tmp_path):
    dummies = pd.get_dummies(TABLE, prefix_sep="=", dtype=float)
    tcr.save(tmp_path / "e.safetensors", tcr.erasers.leace(TABLE, PEOPLE.sex))
    eraser = tcr.load(tmp_path / "e.safetensors")
    assert sorted(eraser.encoding.outputs) == sorted(dummies)
    rows = dummies[eraser.encoding.outputs].to_numpy()
    assert (eraser.encoding(TABLE) == rows).all()
    assert_allclose(eraser(PEOPLE), leace_map(rows, MALE)(rows), atol=1e-3)
    wives = PEOPLE[PEOPLE.role == "Wife"].assign(role=" Wife")  # which lack the other categories
    assert (eraser.encoding(wives) == rows[wives.index]).all()


def test_empty_cells_are_marked_and_what_the_fit_never_saw_is_refused():
    gaps = TABLE.assign(hours=TABLE.hours.mask(TABLE.index < 5), role=TABLE.role.mask(MALE == 0))
    encoding = tcr.moments(gaps).encoding
    names = "age role=(empty) role=Husband role=Single hours hours=(empty)"
    assert encoding.outputs[:6] == names.split()
    new = pd.DataFrame({"age": [30], "role": "?", "hours": [None], "school": "Basic"})
    assert encoding(new).tolist() == [[30, 1, 0, 0, gaps.hours.median(), 1, 1, 0]]
    for change, message in [
        ({"age": None}, "'age' has what the fit never saw.*an empty cell"),
        ({"role": "Lodger"}, "'role' has what the fit never saw in 1 of 1 rows.*'Lodger'"),
        ({"school": "basic"}, "'basic'. Write them as the fit's categories, such as 'Basic'"),
    ]:
        with pytest.raises(ValueError, match=message):
            encoding(new.assign(**change))


def test_a_column_with_rare_categories_takes_new_ones_at_about_their_rate():
    towns = pd.Series(np.random.default_rng(0).zipf(1.7, 4000)).map("town {}".format).to_frame()
    encoding = tcr.moments(towns[:2000]).encoding
    new = ~towns[0][2000:].isin(towns[0][:2000])
    assert new.sum() > 20 and (encoding(towns[2000:]).sum(axis=1) == ~new).all()
    with pytest.raises(ValueError, match=r"never saw.*'Town 1'"):
        encoding(towns[2000:].replace("town 1", "Town 1"))


def test_an_encoding_of_format_2_reads_cells_as_it_did():
    encoding = Encoding((Column("role", ("Husband", "Wife")),))
    with pytest.warns(UserWarning, match="never saw"):
        found = encoding(pd.DataFrame({"role": ["wife.", "Lodger"]}))
    assert found.tolist() == [[0, 1], [0, 0]]


def test_a_name_that_stands_twice_is_refused_only_if_it_is_used():
    eraser, spare = tcr.erasers.leace(FRAME, CONCEPT), pd.DataFrame(X[:, :2], columns=["e", "e"])
    assert_allclose(eraser(pd.concat([FRAME, spare], axis=1)), ERASED, atol=1e-4)
    with pytest.raises(ValueError, match="several columns named b"):
        eraser(pd.concat([FRAME, FRAME.b], axis=1))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (TABLE.age.astype(str).mask(TABLE.index == 7, "4o"), "'4o' in place of a number in row 7"),
        (TABLE.age.map("${},000".format), "in place of a number in row 0"),
        (TABLE.index.map("person {}".format), "identifiers or free text"),
        (pd.to_datetime(TABLE.age, unit="D"), "dates"),
    ],
)
def test_a_column_that_is_neither_numbers_nor_categories_is_refused(column, message):
    mend = re.escape(".drop(columns=['odd', 'blank'])")
    with pytest.raises(ValueError, match=f"'odd' has .*{message}.*no values.*{mend}.*astype"):
        tcr.describe(TABLE.assign(odd=column, blank=np.nan), MALE)


def test_test_rows_teach_the_encoding_nothing():
    test = SPLIT == "test"
    other = TABLE.assign(role=TABLE.role.mask(test, "Lodger"), hours=TABLE.hours.mask(test))
    one, two = (as_dataset(own, MALE, split=SPLIT).for_fitting(0) for own in (TABLE, other))
    assert (two.features == two.encoding(other).astype(np.float32)).all()
    assert one.encoding.outputs == two.encoding.outputs and "role=Lodger" in two.notes[-1]
    assert [c.fill for c in one.encoding.columns] == [c.fill for c in two.encoding.columns]


def test_the_columns_that_carry_a_concept_are_named_and_no_others():
    people = census(3000)
    male, noise = people.sex == "Male", np.random.default_rng(1).normal(size=3000)
    table = people.drop(columns="sex").assign(
        spread=noise * (1 + 3 * male), rare=male & (noise > 1.5)
    )
    found = as_dataset(table, people.sex).carriers["concept"]
    assert next(iter(found)) == "role" and set(found) == {"role", "hours", "spread", "rare"}
    expected = r_squared(pd.get_dummies(people.role).to_numpy(float), male.to_numpy(int))
    assert found["role"] == pytest.approx(expected, abs=0.002)
    beyond = as_dataset(table, people.sex, task=people.role).carriers["concept"]
    assert "role" not in beyond and "hours" in beyond


def test_a_named_series_is_printed_by_its_name_and_keeps_its_key():
    found = tcr.fit("leace", FRAME, pd.Series(CONCEPT, name="gender"), task=TASK, split=SPLIT)
    card = found.scorecard
    assert str(card).startswith("gender is ") and "Columns that carried gender" in str(card)
    assert card.verdicts == {"concept": card.verdicts["gender"]}
    assert found.eraser.encoding.inputs == list("abcd")


@pytest.mark.parametrize("call", [tcr.compare, tcr.audit.examine])
def test_a_mistyped_keyword_names_the_call(call):
    with pytest.raises(TypeError, match=rf"^{call.__name__}\(\) .*'tsak'. Did you mean 'task'"):
        call("leace", X, CONCEPT, tsak=TASK)


def test_sparse_matrices_vectors_in_cells_and_saved_bfloat16_are_features(tmp_path):
    cells = pd.Series(list(X))
    for features in (
        scipy.sparse.csr_matrix(X),
        scipy.sparse.coo_array(X),
        cells,
        cells.to_frame(),
    ):
        assert_allclose(tcr.erasers.leace(features, CONCEPT)(features), ERASED, atol=1e-4)
    with pytest.raises(ValueError, match=r"shape \(3,\) in row 199"):
        tcr.describe(pd.Series([*X[:-1], X[0, :3]]), CONCEPT)
    np.save(tmp_path / "x.npy", X.astype(jax.numpy.bfloat16))
    found = tcr.describe(np.load(tmp_path / "x.npy"), CONCEPT)
    assert_allclose(found.scores, [r_squared(X, CONCEPT)], 1e-2)


def test_a_table_with_text_is_judged_whatever_its_units_and_rare_values():
    row = np.arange(200)
    table = TABLE.assign(
        age=TABLE.age.mask(row == 170, 9999),
        gain=np.where(row % 14 == 0, 5e4, 0),
        town=np.where(row % 25 == 0, "Small", "Large"),
    )
    card = tcr.scorecard(table, table[["gain"]], MALE, split=SPLIT)
    # One column of six is left, though it has nearly all the raw variance.
    assert card.wild_rows.tolist() == [170] and 0.1 < card.retained < 0.35


def test_a_chain_is_refused_if_its_parts_order_their_columns_differently():
    first = tcr.erasers.leace(FRAME, CONCEPT)
    between = pd.DataFrame(first(FRAME), columns=FRAME.columns)
    edited = np.asarray(first.followed_by(tcr.erasers.leace(between, TASK))(FRAME), float)
    assert_allclose((TASK - TASK.mean()) @ edited / len(TASK), 0, atol=1e-7)
    with pytest.raises(ValueError, match=r"gives the columns a, b, c, d, .* fitted on d, c, b, a"):
        first.followed_by(tcr.erasers.leace(between[list("dcba")], TASK))


def test_a_column_whose_units_decide_the_share_retained_is_named():
    def said(frame):
        return " ".join(tcr.scorecard(frame, frame[["b", "c"]], CONCEPT, split=SPLIT).warnings)

    assert "all of the variance is in c," in said(FRAME.assign(c=1000 * FRAME.c))
    assert "of the variance is in" not in said(FRAME)


def test_a_third_answer_is_not_called_a_number():
    table = TABLE.assign(union=np.array(["no", "yes"])[TASK])
    with pytest.raises(ValueError, match="'maybe' in place of yes or no in row 3"):
        tcr.erasers.leace(table, MALE)(
            table.assign(union=table.union.mask(table.index == 3, "maybe"))
        )


def test_a_masked_array_is_refused():
    for rows in [(X, np.ma.masked_equal(TASK + CONCEPT, 2)), (np.ma.masked_less(X, -2), TASK)]:
        with pytest.raises(ValueError, match="mask is not read"):
            tcr.describe(*rows)
    assert tcr.describe(np.ma.array(X), TASK).scores == tcr.describe(X, TASK).scores


@pytest.mark.parametrize(
    "words", [("AA", "Aa"), ("?", "None"), ("NA", None), ("St", "St."), ("A-b", "A–b")]
)
def test_different_spellings_stay_different_categories(words):
    table = FRAME.assign(gene=["aB", *np.array(words, object)[CONCEPT[1:]]])
    assert tcr.describe(table, CONCEPT).scores[0] > 0.999


def test_the_two_unicode_forms_of_an_accent_are_one_category():
    table = FRAME.assign(job=np.array(["caf\u00e9", "cafe\u0301"])[CONCEPT])
    assert tcr.moments(table).encoding.outputs[4:] == ["job=caf\u00e9"]


def test_a_column_of_yes_and_no_takes_no_other_code(tmp_path):
    table = FRAME.assign(owns=np.array(["no", "yes"])[CONCEPT])
    tcr.save(tmp_path / "e.safetensors", tcr.erasers.leace(table, CONCEPT))
    eraser = tcr.load(tmp_path / "e.safetensors")
    assert_allclose(eraser(table.assign(owns=CONCEPT)), eraser(table))
    with pytest.raises(ValueError, match="'owns' has the number 2 in place of yes or no in row"):
        eraser(table.assign(owns=2 - CONCEPT))
