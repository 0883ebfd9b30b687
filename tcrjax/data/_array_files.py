"""Files of arrays: `.npy`, `.npz` and safetensors. Nothing is unpickled."""

import math
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import scipy

from ._memory import require_memory
from ._stored import Batch, Stored


class NumpyFile(Stored):
    faults = (
        *(ValueError, EOFError, SyntaxError, TypeError, OverflowError, tokenize.TokenError),
        *(zipfile.BadZipFile, zlib.error, RuntimeError, OSError, KeyError),
    )
    mend = (
        "If it is cut short or damaged, save it again with NumPy. Pickled objects are never "
        "loaded: save text with `.astype(str)`."
    )


class Npy(NumpyFile):
    """One memory-mapped array, called `name`, or the fields of a structured one."""

    def __init__(self, path: Path, name: str) -> None:
        self.origin = path
        fields = self._mapped().dtype.names
        self.nameless = not fields
        super().__init__(path, fields or [name])

    def _mapped(self) -> np.ndarray:
        with self.reading():
            return np.atleast_1d(np.lib.format.open_memmap(self.origin, "r"))

    def cells(self, name: str) -> np.ndarray:
        return self._mapped() if self.nameless else self._mapped()[name]

    def row_reader(self, name: str) -> Callable[[slice], np.ndarray]:
        # A new mapping for each batch lets go of the pages that have been read.
        return lambda rows: np.asarray(self.cells(name)[rows])


class Npz(NumpyFile):
    def __init__(self, path: Path) -> None:
        self.origin = path
        with self.reading():
            self.archive = zipfile.ZipFile(path)  # stays open: it may list thousands of arrays
        members = [own for own in self.archive.namelist() if own.endswith(".npy")]
        super().__init__(path, [own.removesuffix(".npy") for own in members])

    @staticmethod
    def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
        """The shape, whether it is stored by columns, and the type."""
        if np.lib.format.read_magic(member) == (1, 0):
            return np.lib.format.read_array_header_1_0(member)
        return np.lib.format.read_array_header_2_0(member)

    def _shape(self, name: str) -> tuple[int, ...]:
        with self.reading(name), self.archive.open(f"{name}.npy") as member:
            return self._header(member)[0] or (1,)

    def row_reader(self, name: str) -> Callable[[slice], np.ndarray]:
        with self.reading(name):
            member = self.archive.open(f"{name}.npy")  # closed when the reader is dropped
            shape, by_columns, dtype = self._header(member)
        if len(shape) < 2 or by_columns or dtype.hasobject:
            return super().row_reader(name)
        start, size = member.tell(), math.prod(shape[1:]) * dtype.itemsize

        def read(rows: slice) -> np.ndarray:
            count = rows.stop - rows.start
            require_memory(count * size, self.subject(name))
            with self.reading(name):
                member.seek(start + rows.start * size)
                return np.frombuffer(member.read(count * size), dtype).reshape(count, *shape[1:])

        return read

    def cells(self, name: str) -> np.ndarray:
        require_memory(self.archive.getinfo(f"{name}.npy").file_size, self.subject(name))
        with self.reading(name), self.archive.open(f"{name}.npy") as member:
            return np.atleast_1d(np.lib.format.read_array(member, allow_pickle=False))

    def count(self, name: str) -> int:
        return self._shape(name)[0]

    def first_row(self, names: Sequence[str]) -> Batch:
        """Zeros of the right shape, since only its width is wanted and a row may cost all."""
        return {name: np.zeros((1, *self._shape(name)[1:]), np.float32) for name in names}


class Sparse(NumpyFile):
    """The one matrix that `scipy.sparse.save_npz` wrote. It is made dense a batch at a time."""

    nameless = True

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(path, [name])
        with self.reading():
            self.matrix = scipy.sparse.csr_array(scipy.sparse.load_npz(path))
            self.matrix.check_format(full_check=True)

    def cells(self, name: str) -> np.ndarray:
        require_memory(8 * math.prod(self.matrix.shape), f"{self.origin}, made dense,")
        return self.matrix.toarray()

    def count(self, name: str) -> int:
        return self.matrix.shape[0]

    def row_reader(self, name: str) -> Callable[[slice], np.ndarray]:
        return lambda rows: self.matrix[rows].toarray()


class Safetensors(Stored):
    faults = safetensors.SafetensorError, TypeError, AttributeError

    def __init__(self, path: Path) -> None:
        self.origin = path
        self.shapes = self._read(
            lambda file: {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
        )
        super().__init__(path, list(self.shapes))

    def _read(self, read: Callable[[Any], Any]) -> Any:
        with self.reading(), safetensors.safe_open(self.origin, "numpy") as file:
            return read(file)

    def cells(self, name: str) -> np.ndarray:
        return np.atleast_1d(self._read(lambda file: file.get_tensor(name)))

    def count(self, name: str) -> int:
        return (self.shapes[name] or [1])[0]

    def row_reader(self, name: str) -> Callable[[slice], np.ndarray]:
        return lambda rows: self._read(lambda file: file.get_slice(name)[rows])
