import re

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA

from tcrjax.concepts import BCE
from tcrjax.erasers import leace, tcr_dis, tcr_era
from tests.oracles import leace_map, logistic_gain, r_squared
from tests.rows import correlated, three_classes

FEATURES, CONCEPT, TASK, _ = correlated()
KEY = jax.random.key(0)
SHORT = {"task": TASK, "steps": 20}


def test_disentangling_saves_more_of_the_task_than_leace_alone_at_any_scale():
    def task_kept(erased):
        # The erased direction holds only rounding, from which float64 would read the labels.
        return r_squared(PCA(3).fit_transform(np.float64(erased)), TASK)

    alone = task_kept(leace(FEATURES, CONCEPT)(FEATURES))
    for scale in (1, 1e-6, 1e6):
        features = (FEATURES + 5) * np.float32(scale)
        erased = tcr_dis(features, CONCEPT, key=KEY, **SHORT)(features)
        assert logistic_gain(erased, CONCEPT, C=1) < 1e-6
        assert task_kept(erased) > alone + 0.02


def test_eight_keys_are_one_compilation_and_agree_with_separate_calls():
    keys = jax.random.split(KEY, 8)
    compiled = []

    def count(event, duration_secs, **details):
        # `vmap` itself broadcasts and transposes the outputs, to put the keys' axis first.
        own = not re.search("broadcast|transpose", details.get("fun_name", ""))
        if event.endswith("backend_compile_duration") and own:
            compiled.append(details)

    def fit(key, learning_rate=1e-2):
        return tcr_dis(FEATURES, CONCEPT, key=key, learning_rate=learning_rate, **SHORT)

    separate = [fit(key) for key in keys]
    jax.monitoring.register_event_duration_secs_listener(count)
    try:
        fit(jax.random.wrap_key_data(jax.random.key_data(KEY)), 3e-3)
        assert not compiled, "a new key or learning rate must not recompile"
        batch = jax.vmap(fit)(keys)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert len(compiled) == 1, compiled
    outputs = jax.vmap(lambda eraser: eraser(FEATURES))(batch)
    for output, history, eraser in zip(outputs, batch.history, separate, strict=True):
        assert_allclose(history, eraser.history, rtol=2e-3, atol=1e-6)
        assert np.abs(output - eraser(FEATURES)).mean() < 2e-3 * output.std()
    assert np.abs(outputs[0] - outputs[1]).mean() > 0.3 * outputs.std()


def test_then_receives_the_networks_output_and_every_argument():
    seen = {}

    def spy(features, concept, **arguments):
        seen.update(arguments, features=features, concept=concept)
        return leace(features, concept)

    tokens, concept, task = (
        FEATURES.reshape(20, 10, 4),
        CONCEPT.reshape(20, 10),
        TASK.reshape(20, 10),
    )
    arguments = {"task": task, "key": KEY, "steps": 20, "weights": np.ones((20, 10))}
    network = tcr_dis(tokens, concept, then=None, **arguments)
    eraser = tcr_dis(tokens, concept, then=spy, validation=(tokens[:2], concept[:2]), **arguments)
    assert (network.method, eraser.method) == ("tcr-dis", "tcr-dis+leace")
    assert seen["concept"] is concept and seen["task"] is task
    assert seen["weights"] is arguments["weights"] and seen["key"] is not None
    assert_allclose(seen["features"], network(tokens), atol=1e-5)
    assert_allclose(seen["validation"][0], network(tokens[:2]))


@pytest.mark.slow
def test_direct_erasure_of_several_concepts_keeps_the_task():
    concepts = {"concept": CONCEPT, "kind": three_classes(FEATURES)}
    erased = tcr_era(FEATURES, concepts, task=TASK, key=KEY)(FEATURES)
    for classes in concepts.values():
        assert logistic_gain(erased, classes, C=100) < logistic_gain(FEATURES, classes, C=100) / 30
    # In float64, or the probe would read the task from the rounding in the erased directions.
    by_leace = leace_map(FEATURES, np.c_[CONCEPT, np.eye(3)[concepts["kind"]]])(FEATURES)
    assert r_squared(erased, TASK) > 0.3 > 0.05 > r_squared(by_leace, TASK)


def test_the_papers_probes_and_sgd_are_options_that_an_eraser_remembers():
    named = tcr_era(FEATURES, CONCEPT, key=KEY, whiten=False, sgd=True, learning_rate=0.1, **SHORT)
    sgd = optax.sgd(optax.cosine_decay_schedule(0.1, 20), momentum=0.9)
    spelled = tcr_era(FEATURES, CONCEPT, key=KEY, score=BCE(C=0.01), optimizer=sgd, **SHORT)
    assert_allclose(named.history, spelled.history, atol=1e-5)
    assert (named.refit(FEATURES, CONCEPT, task=TASK, key=KEY).history == named.history).all()


@pytest.mark.parametrize("method", [tcr_dis, tcr_era])
def test_the_task_and_the_key_are_required(method):
    with pytest.raises(ValueError, match="task="):
        method(FEATURES, CONCEPT, key=KEY)
    with pytest.raises(ValueError, match="key="):
        method(FEATURES, CONCEPT, task=TASK)
