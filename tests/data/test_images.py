import io
import tarfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tcrjax.data import read_images

IMAGES = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 3), np.uint8)
LABELS = np.array([99, 0, 7])
ARRAYS = {
    "train_images": IMAGES,
    "train_labels": LABELS,
    "test_images": IMAGES[:1],
    "test_labels": LABELS[:1],
}
# Each record is a coarse label, a fine label, and then all red, all green and all blue values.
RECORDS = [
    bytes([19, label]) + b"".join(image[..., colour].tobytes() for colour in range(3))
    for image, label in zip(IMAGES, LABELS, strict=True)
]


def pack(path, **files):
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-100-binary/{name}.bin")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def test_an_npz_an_archive_and_its_folder_read_alike(tmp_path):
    np.savez(tmp_path / "images.npz", **ARRAYS, unused=np.array([None]))
    archive = pack(tmp_path / "cifar.tar.gz", train=b"".join(RECORDS), test=RECORDS[0])
    (tmp_path / "train.bin").write_bytes(b"".join(RECORDS))
    (tmp_path / "test.bin").write_bytes(RECORDS[0])
    for path in (tmp_path / "images.npz", archive, tmp_path):
        images = read_images(path)
        assert images.num_classes == 100
        for name, array in ARRAYS.items():
            assert_array_equal(getattr(images, name), array)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"test_labels": None}, "no array 'test_labels'"),
        ({"train_images": IMAGES / 255}, "as uint8"),
        ({"train_images": IMAGES.transpose(0, 3, 1, 2)}, "height, width, 3"),
        ({"test_images": IMAGES[:1, :8]}, "Resize them alike"),
        ({"train_labels": LABELS[:2]}, "each of the 3 images"),
        ({"train_labels": LABELS - 1}, "-1 in row 1"),
        ({"train_labels": LABELS.astype(object)}, "cannot be read"),
    ],
)
def test_wrong_arrays_are_named(tmp_path, change, message):
    arrays = {name: array for name, array in (ARRAYS | change).items() if array is not None}
    np.savez(tmp_path / "images.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        read_images(tmp_path / "images.npz")


def test_damaged_and_foreign_archives_are_refused(tmp_path):
    path = tmp_path / "cifar.tar.gz"
    with pytest.raises(ValueError, match="whole CIFAR-100 records"):
        read_images(pack(path, train=RECORDS[0][:-1], test=RECORDS[0]))
    with pytest.raises(ValueError, match="pickles are never loaded"):
        read_images(pack(path, other=b""))
    path.write_bytes(pack(path, train=RECORDS[0], test=RECORDS[1]).read_bytes()[:4000])
    with pytest.raises(ValueError, match="whole archive"):
        read_images(path)
