"""Keep the recipe of `embed` with its rows: in Parquet's metadata, or else in a file beside them.

A checksum of all the rows stands next to it, so that it is never taken for that of other rows.
"""

import contextlib
import dataclasses
import json
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow.parquet

from tcrjax.erasers import Recipe

from ._arrow_files import ParquetFolder
from ._read import read_table

METADATA_KEY = "tcrjax.recipe"


def recipe_file(rows: Path) -> Path:
    return rows.with_name(f"{rows.name}.recipe.json")


def checksum(rows: np.ndarray, earlier: int) -> int:
    return zlib.crc32(np.ascontiguousarray(rows, "<f4").data, earlier)


def recipe_text(recipe: Recipe, rows_checksum: int) -> str:
    return json.dumps({"recipe": dataclasses.asdict(recipe), "checksum": rows_checksum}, indent=2)


def stored_recipe(path: Path, features: Sequence[str]) -> Recipe | None:
    """The recipe that came with a file of rows, if these columns are just what `embed` wrote."""
    if path.is_dir():
        recipes = {stored_recipe(part, features) for part in ParquetFolder.files(path)}
        return recipes.pop() if len(recipes) == 1 else None
    try:
        stored = json.loads(_stored_text(path))
        recipe = Recipe(**stored["recipe"] | {"probes": tuple(stored["recipe"]["probes"])})
        found = 0
        for rows, _ in read_table(path).feature_batches(features):
            found = checksum(rows, found)
        return recipe if found == stored["checksum"] else None
    except (OSError, ValueError, KeyError, TypeError):  # so the rows count as from elsewhere
        return None


def _stored_text(path: Path) -> bytes:
    with contextlib.suppress(pyarrow.ArrowInvalid):  # whatever its extension has become
        return pyarrow.parquet.read_metadata(path).metadata[METADATA_KEY.encode()]
    return recipe_file(path if recipe_file(path).exists() else path.resolve()).read_bytes()
