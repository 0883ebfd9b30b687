"""Settings for the whole suite, and the names that docstring examples may use."""

import doctest
import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tcrjax as tcr
from tcrjax.attackers import _attackers
from tcrjax.cli._cache import compile_quickly
from tcrjax.core._compile import OLDER_GENERATOR, _eagerly_with, make_room
from tests.models.language import tiny_language_model
from tests.rows import correlated, tiny_model


def pytest_addoption(parser):
    parser.addoption(
        "--optimised", action="store_true", help="compile as users do, with XLA's optimisations"
    )


def pytest_configure(config):
    # Compiling dominates the suite, so workers and subprocesses share what is compiled.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        cache = tempfile.TemporaryDirectory(prefix="tcrjax-tests-")
        config.add_cleanup(cache.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
    jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    if config.getoption("optimised"):
        return
    # The problems are tiny, so optimising the machine code costs more than it saves.
    compile_quickly()
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    # The scorecard's network is the exception: it has few shapes, and runs in hundreds of tests.
    optimised = OLDER_GENERATOR | {"xla_backend_optimization_level": 2}
    optimised["xla_llvm_disable_expensive_passes"] = False
    _attackers.network_scores = _eagerly_with(optimised, _attackers.network_scores, np.inf)


@pytest.fixture(autouse=True, scope="module")
def room_for_compiled_code():
    """Tests also compile much that the library does not see."""
    make_room()


@pytest.fixture(autouse=True)
def seeded_secrets(monkeypatch):
    """Each new secret still differs, but a verdict near its limit does not vary between runs."""
    monkeypatch.setattr("secrets.token_bytes", np.random.default_rng(0).bytes)


@pytest.fixture(autouse=True)
def example_names(request, doctest_namespace):
    if isinstance(getattr(request.node, "dtest", None), doctest.DocTest):
        doctest_namespace.update(correlated()._asdict(), jax=jax, jnp=jnp, np=np, tcr=tcr)
        doctest_namespace["tmp_path"] = request.getfixturevalue("tmp_path")
        if "tiny_model" in request.node.dtest.docstring:
            doctest_namespace["tiny_model"] = tiny_model()
        if "tiny_language_model" in request.node.dtest.docstring:
            doctest_namespace["tiny_language_model"] = tiny_language_model()
