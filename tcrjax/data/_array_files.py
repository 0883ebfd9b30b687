"""Files of arrays: `.npy`, `.npz` and safetensors. Nothing is unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import scipy

from ._memory import require_memory
from ._stored import Batch, Stored

NUMPY_FAULTS = ValueError, EOFError, SyntaxError, TypeError, tokenize.TokenError
ZIP_FAULTS = zipfile.BadZipFile, zlib.error, RuntimeError, OSError, KeyError
NUMPY_MEND = (
    "If it is cut short or damaged, save it again with NumPy. Pickled objects are never loaded: "
    "save text with `.astype(str)`."
)


class Npy(Stored):
    """One memory-mapped array, called `name`, or the fields of a structured one."""

    def __init__(self, path: Path, name: str) -> None:
        self.origin = path
        fields = self._mapped().dtype.names
        self.nameless = not fields
        super().__init__(path, fields or [name])

    def _mapped(self) -> np.ndarray:
        with self.reading(*NUMPY_FAULTS, OverflowError, mend=NUMPY_MEND):
            return np.atleast_1d(np.lib.format.open_memmap(self.origin, "r"))

    def cells(self, name: str) -> np.ndarray:
        array = self._mapped()
        return array[name] if array.dtype.names else array

    def batches(self, names: Sequence[str], size: int) -> Iterator[Batch]:
        # A new mapping for each batch lets go of the pages that have been read.
        for start in range(0, self.count(names[0]), size):
            yield {name: np.asarray(self.cells(name)[start : start + size]) for name in names}


class Npz(Stored):
    def __init__(self, path: Path) -> None:
        self.origin = path
        with self.reading(*ZIP_FAULTS, ValueError, mend=NUMPY_MEND):
            self.archive = zipfile.ZipFile(path)  # stays open: it may list thousands of arrays
        self.sizes = {
            member.filename.removesuffix(".npy"): member.file_size
            for member in self.archive.infolist()
            if member.filename.endswith(".npy")
        }
        super().__init__(path, list(self.sizes))

    def _read(self, name: str, read: Any) -> Any:
        with (
            self.reading(*NUMPY_FAULTS, *ZIP_FAULTS, mend=f"Column {name!r}: {NUMPY_MEND}"),
            self.archive.open(f"{name}.npy") as member,
        ):
            return read(member)

    def _shape(self, name: str) -> tuple[int, ...]:
        def from_header(member: Any) -> tuple[int, ...]:
            short = np.lib.format.read_magic(member) == (1, 0)
            formats = np.lib.format
            read = formats.read_array_header_1_0 if short else formats.read_array_header_2_0
            return read(member)[0] or (1,)

        return self._read(name, from_header)

    def cells(self, name: str) -> np.ndarray:
        require_memory(self.sizes[name], f"{self.origin}: column {name!r}")
        return self._read(name, lambda member: np.lib.format.read_array(member, allow_pickle=False))

    def count(self, name: str) -> int:
        return self._shape(name)[0]

    def first_row(self, names: Sequence[str]) -> Batch:
        """Zeros of the right shape, since only its width is wanted and a row costs the whole."""
        return {name: np.zeros((1, *self._shape(name)[1:]), np.float32) for name in names}


class Sparse(Stored):
    """The one matrix that `scipy.sparse.save_npz` wrote. It is made dense a batch at a time."""

    nameless = True

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, [name])
        with self.reading(*NUMPY_FAULTS, *ZIP_FAULTS, NotImplementedError, mend=NUMPY_MEND):
            self.matrix = scipy.sparse.csr_array(scipy.sparse.load_npz(path))
            self.matrix.check_format(full_check=True)

    def cells(self, name: str) -> np.ndarray:
        require_memory(8 * math.prod(self.matrix.shape), f"{self.origin}, made dense,")
        return self.matrix.toarray()

    def count(self, name: str) -> int:
        return self.matrix.shape[0]

    def batches(self, names: Sequence[str], size: int) -> Iterator[Batch]:
        for start in range(0, self.matrix.shape[0], size):
            yield {names[0]: self.matrix[start : start + size].toarray()}


class Safetensors(Stored):
    def __init__(self, path: Path) -> None:
        self.origin = path
        self.shapes = self._read(
            lambda file: {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        )
        super().__init__(path, list(self.shapes))

    def _read(self, read: Any) -> Any:
        faults = safetensors.SafetensorError, TypeError, AttributeError
        with (
            self.reading(*faults, mend="It is cut short or damaged. Save it again."),
            safetensors.safe_open(self.origin, "numpy") as file,
        ):
            return read(file)

    def cells(self, name: str) -> np.ndarray:
        return self._read(lambda file: file.get_tensor(name))

    def count(self, name: str) -> int:
        return (self.shapes[name] or [1])[0]

    def batches(self, names: Sequence[str], size: int) -> Iterator[Batch]:
        count = self.count(names[0])
        for start in range(0, count, size):
            rows = slice(start, min(start + size, count))
            yield self._read(lambda file, at=rows: {n: file.get_slice(n)[at] for n in names})
