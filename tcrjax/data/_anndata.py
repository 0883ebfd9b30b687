"""AnnData's `.h5ad` files. Their columns are the matrices of `obsm` and the columns of `obs`."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tcrjax.pretrained import require_packages

from ._cells import Cells
from ._stored import Stored

INDEX = "obs_names"


class AnnData(Stored):
    """The counts in `X` are never read, however large they are."""

    ragged = False
    faults = OSError, KeyError, TypeError, ValueError

    def __init__(self, path: Path) -> None:
        require_packages("anndata", extras="anndata")
        self.origin = path
        with self._opened() as (file, read):
            self.obs = read(file["obs"])
            self.matrices = list(file.get("obsm", ()))
            # A sparse matrix or a data frame is a group of arrays, and has no shape.
            self.dense = {own for own in self.matrices if hasattr(file["obsm"][own], "shape")}
        if not self.matrices:
            raise ValueError(
                f"{path} has nothing in `obsm`, where the features must be. Put an embedding "
                "there, as `scanpy.pp.pca` does."
            )
        self._matrix = functools.cache(self._read_matrix)
        super().__init__(path, [*self.matrices, *self.obs.columns, INDEX])

    @contextlib.contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        import anndata.io
        import h5py

        with self.reading(), h5py.File(self.origin, "r") as file:
            yield file, anndata.io.read_elem

    def _read_matrix(self, name: str) -> np.ndarray:
        with self._opened() as (file, read):
            matrix = read(file["obsm"][name])
            return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix)

    def cells(self, name: str) -> Cells:
        if name in self.matrices:
            return self._matrix(name)
        return pa.array(self.obs[name] if name in self.obs else self.obs.index.to_series())

    def row_reader(self, name: str) -> Callable[[slice], Cells]:
        def read(rows: slice) -> np.ndarray:
            with self._opened() as (file, _):
                return file["obsm"][name][rows]

        return read if name in self.dense else super().row_reader(name)

    def count(self, name: str) -> int:
        return len(self.obs)

    def write_copy(self, out: Path, name: str, features: np.ndarray) -> None:
        """The whole file, with one more matrix in `obsm`."""
        import anndata.io
        import h5py

        shutil.copyfile(self.origin, out)
        with h5py.File(out, "r+") as file:
            anndata.io.write_elem(file["obsm"], name, features)

    def write_only(self, out: Path, name: str, features: np.ndarray, kept: Sequence[str]) -> None:
        """A file of these features, the rows' names and the `kept` columns, and nothing else."""
        import anndata

        obsm = {own: self.cells(own) for own in kept if own in self.matrices} | {name: features}
        obs = self.obs[[own for own in kept if own in self.obs]].copy()
        anndata.AnnData(obs=obs, obsm=obsm).write_h5ad(out)
