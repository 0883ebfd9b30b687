"""Where batches and their streams wait between passes."""

import io
import pickle
from pathlib import Path
from typing import Any

import torch

from tcrjax.core import Labels


class _Pickler(pickle.Pickler):
    """Pickles tensors and labels so that their memory is freed as soon as they are dropped."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Labels):  # Equinox holds on to any module that skips `__init__`
            return Labels, (value.values, value.known, value.classes)
        if type(value) is not torch.Tensor or not value.numel():
            return NotImplemented
        raw = value.contiguous().flatten().view(torch.uint8).numpy()
        return _tensor, (raw, value.dtype, tuple(value.shape))


def _tensor(raw: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.from_numpy(raw).view(dtype).reshape(shape)


class Cache:
    """Values by number. Those that do not fit in `room` bytes wait in a temporary folder."""

    def __init__(self, room: int, folder: Path) -> None:
        self.room, self.folder = room, folder
        self.kept: dict[int, bytes | None] = {}

    def __len__(self) -> int:
        return len(self.kept)

    def __setitem__(self, index: int, value: Any) -> None:
        self.room += len(self.kept.get(index) or b"")
        _Pickler(file := io.BytesIO()).dump(value)
        if len(packed := file.getvalue()) <= self.room:
            self.kept[index], self.room = packed, self.room - len(packed)
        else:
            self.kept[index] = None
            (self.folder / str(index)).write_bytes(packed)

    def __getitem__(self, index: int) -> Any:
        return pickle.loads(self.kept[index] or (self.folder / str(index)).read_bytes())
