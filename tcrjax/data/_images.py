"""Labelled images, from an `.npz` or from CIFAR-100's binary archive."""

import tarfile
import zlib
from pathlib import Path

import numpy as np

from tcrjax.distill import Images, checked_images

from ._array_files import Npz

CIFAR_FILES = "train.bin", "test.bin"
CIFAR_RECORD = 2 + 3 * 32 * 32  # a coarse label, a fine label, and the three colour planes
CIFAR_CLASSES = 100


def read_images(path: Path) -> Images:
    """An `.npz` of train and test images and labels, or `cifar-100-binary`, packed or not."""
    if path.suffix.lower() == ".npz":
        arrays, names = Npz(path), Images._fields[1:]
        if lacking := [name for name in names if name not in arrays]:
            raise ValueError(f"{path} has no array {lacking[0]!r}. Save {', '.join(names)} in it.")
        return checked_images(str(path), *map(arrays.cells, names))
    train, test = _cifar_files(path)
    return checked_images(str(path), *_records(train, path), *_records(test, path))


def _cifar_files(path: Path) -> list[bytes]:
    found: dict[str, bytes] = {}
    if path.is_dir():
        found = {name: (path / name).read_bytes() for name in CIFAR_FILES if (path / name).exists()}
    else:
        try:
            with tarfile.open(path) as archive:  # read in memory: nothing is unpacked
                for member in archive:
                    name = Path(member.name).name
                    if name in CIFAR_FILES and member.isfile():
                        found[name] = archive.extractfile(member).read()  # type: ignore[union-attr]
        except (tarfile.TarError, EOFError, zlib.error) as error:
            raise ValueError(
                f"{path} is neither an .npz nor a whole archive. Give an .npz of images, or "
                "download cifar-100-binary.tar.gz again."
            ) from error
    if len(found) < len(CIFAR_FILES):
        raise ValueError(
            f"{path} lacks train.bin or test.bin. Use cifar-100-binary.tar.gz: CIFAR's Python "
            "version is pickled, and pickles are never loaded."
        )
    return [found[name] for name in CIFAR_FILES]


def _records(content: bytes, path: Path) -> tuple[np.ndarray, np.ndarray]:
    values = np.frombuffer(content, np.uint8)
    labels = values[1::CIFAR_RECORD]
    if not values.size or values.size % CIFAR_RECORD or labels.max() >= CIFAR_CLASSES:
        raise ValueError(f"{path} does not hold whole CIFAR-100 records. Download it again.")
    planes = values.reshape(-1, CIFAR_RECORD)[:, 2:].reshape(-1, 3, 32, 32)
    return np.ascontiguousarray(planes.transpose(0, 2, 3, 1)), labels
