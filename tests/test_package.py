"""Promises of the package as a whole: lazy imports, layers, precision and float64."""

import ast
import builtins
import subprocess
import symtable
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import tcrjax as tcr
from tests.oracles import leace_map, logistic_gain, r_squared
from tests.rows import correlated

LAYERS = [
    {"core"},
    {"frames", "wording"},
    {"numerics", "topology"},
    {"concepts", "datasets"},
    {"editing", "attackers"},
    {"judging", "translation"},
    {"evaluation"},
    {"erasers", "transfer"},
    {"distill", "pretrained", "search"},
    {"audit", "exporting"},
    {"models"},
    {"data", "report"},
    {"workflows", "sklearn"},
    {"cli"},
]
FEATURES, CONCEPT, TASK, SPLIT = correlated()


def loaded_by(program):
    listing = f"import sys\ntry:\n    {program}\nfinally:\n    print(*sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", listing], capture_output=True, text=True, check=True
    )
    return set(result.stdout.split())


def test_help_needs_no_jax_and_describe_no_extras():
    assert not {"jax", "numpy"} & loaded_by(
        "from tcrjax.cli import main; main(['erase', '--help'])"
    )
    modules = loaded_by("import tcrjax; tcrjax.describe, tcrjax.load, tcrjax.erasers")
    assert "jax" in modules and not {"flax", "ott", "sklearn", "pandas", "matplotlib"} & modules


def imports_out_of_order(package, source):
    """The packages that this source imports, in any form and place, from its own row or below."""
    rank = {name: index for index, layer in enumerate(LAYERS) for name in layer}
    paths = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            paths += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            base = [[], ["tcrjax", package], ["tcrjax"]][node.level] + [node.module or ""]
            paths += [".".join([*filter(None, base), alias.name]) for alias in node.names]
        # The top level loads any package on demand, so only its version may be read.
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "tcrjax":
            paths.append(f"tcrjax.{node.attr}")
    found = {path.split(".")[1] for path in paths if path.startswith("tcrjax.")}
    return {
        name for name in found - {package, "__version__"} if rank.get(name, 99) >= rank[package]
    }


def test_packages_import_only_from_earlier_layers():
    root = Path(tcr.__file__).parent
    for path in {*root.glob("*/**/*.py"), root / "sklearn.py"}:
        package, source = (
            path.relative_to(root).parts[0].removesuffix(".py"),
            path.read_text("utf-8"),
        )
        assert not imports_out_of_order(package, source), path
        assert "import_module" not in source or path == root / "core/_shown.py", path


@pytest.mark.parametrize(
    "source",
    [
        "from tcrjax.erasers import leace",
        "def late():\n    from tcrjax import report",
        "import tcrjax.erasers",
        "from ..audit import shear",
        "import tcrjax\ntcrjax.fit",
    ],
)
def test_an_import_up_or_sideways_is_noticed(source):
    assert imports_out_of_order("evaluation", source)


def private_imports(package, source):
    """The private files of other packages that this source imports."""
    nodes = [own for own in ast.walk(ast.parse(source)) if isinstance(own, ast.ImportFrom)]
    paths = [f"{own.module}.{alias.name}".split(".") for own in nodes for alias in own.names]
    ours = [path for path in paths if path[0] == "tcrjax" and path[1] != package]
    return [path for path in ours if any(part[0] == "_" and part[1] != "_" for part in path)]


def test_no_package_imports_a_private_file_of_another():
    for source in ("from tcrjax.core._labels import encode", "from tcrjax.core import _labels"):
        assert private_imports("data", source) and not private_imports("core", source)
    root = Path(tcr.__file__).parent
    for path in root.rglob("*.py"):
        package = path.relative_to(root).parts[0]
        assert not private_imports(package, path.read_text("utf-8")), path


def undefined_names(source):
    """The linters cannot tell these from jaxtyping's shapes, so are told to pass over both."""
    scopes = [symtable.symtable(source, "source", "exec")]
    known = {one.get_name() for one in scopes[0].get_symbols() if one.is_local()}
    for scope in scopes:
        scopes += scope.get_children()
    used = {one.get_name() for scope in scopes for one in scope.get_symbols() if one.is_global()}
    return {name for name in used - known - vars(builtins).keys() if not name.startswith("__")}


def test_every_name_is_defined():
    assert undefined_names("import a\ndef f(b: 'n d'):\n    return a, b, len(c)") == {"c"}
    for path in Path(tcr.__file__).parent.rglob("*.py"):
        assert not undefined_names(path.read_text("utf-8")), path


def test_float64_is_kept_when_x64_is_on():
    with jax.enable_x64(True):
        features = FEATURES.astype(float)
        described = tcr.describe(features, {"concept": CONCEPT, "task": TASK})
        assert_allclose(
            described.diagram[:, 1], [r_squared(features, c) for c in (CONCEPT, TASK)], 1e-12
        )
        assert_allclose(
            tcr.topology.wasserstein(described.diagram, described.diagram + 1e-9), 2e-9, 1e-6
        )
        score = tcr.describe(features, CONCEPT, tcr.BCE()).scores
        assert_allclose(score, logistic_gain(features, CONCEPT), 1e-9)
        erased = tcr.erasers.leace(features, CONCEPT)(features)
        assert_allclose(erased, leace_map(features, CONCEPT)(features), atol=1e-12)
        assert tcr.evaluation.evaluate(erased, CONCEPT, task=TASK, split=SPLIT).status == 0
        for rows in (features, FEATURES):
            shape = jax.eval_shape(
                lambda x: tcr.erasers.tcr_dis(x, CONCEPT, task=TASK, key=jax.random.key(0))(x), rows
            )
            assert shape.dtype == rows.dtype
        fit = tcr.edit(features, CONCEPT, tcr.erase(0), key=jax.random.key(0), steps=30)
        assert fit.history.dtype == np.float64 and fit.history[-1] < fit.history[0] / 2
