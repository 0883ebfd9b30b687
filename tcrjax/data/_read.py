"""Open a file of rows, by its extension or else by how it starts."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ._anndata import AnnData
from ._array_files import Npy, Npz, Safetensors, Sparse
from ._arrow_files import Arrow, JsonLines, Parquet, ParquetFolder
from ._match import joined
from ._saved import ERASER_FILE
from ._stored import Stored
from ._table import Table
from ._text_files import Delimited

READERS: dict[str, Callable[[Path], Stored]] = {
    ".h5ad": AnnData,
    ".safetensors": Safetensors,
    **dict.fromkeys([".parquet", ".pq"], Parquet),
    **dict.fromkeys([".arrow", ".feather"], Arrow),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], JsonLines),
}
SIGNATURES = {b"PAR1": ".parquet", b"ARROW1": ".arrow", b"\x93NUMPY": ".npy", b'{"': ".jsonl"}
TEXT = ".csv", ".tsv", ".txt", ".gz", ".bz2", ".zst"


def read_table(
    path: Path,
    labels: Sequence[Path] | None = None,
    on: str | None = None,
    skip: bool | None = None,
) -> Table:
    """The columns of a file, and beside them those of any label files.

    Their rows are matched by the key `on`, or else by position. With `skip`, a row whose key a
    label file lacks has missing labels. If `labels` or `skip` is `None`, the command has no such
    option, and no message offers it.
    """
    # An .npy, or a CSV without a header, holds the features, or a label named after its file.
    beside = tuple(Table(str(other), _open(other, other.stem)) for other in labels or ())
    table = Table(str(path), _open(path, "features"), beside, takes_labels=labels is not None)
    return joined(table, on, skip) if on else table


def _open(path: Path, array_name: str) -> Stored:
    if path.is_dir():
        if any((path / name).is_file() for name in ("state.json", "dataset_dict.json")):
            return Arrow(path)
        if (path / ERASER_FILE).is_file():
            raise ValueError(f"{path} holds an eraser, and no rows. Name a file of rows.")
        if files := ParquetFolder.files(path):
            return ParquetFolder(path, files)
        raise ValueError(
            f"{path} is a folder, but holds no Parquet files and is not from `save_to_disk` of "
            "Hugging Face's datasets. Name a file. For images, run `tcrjax embed` first."
        )
    with path.open("rb") as file:  # names the path and the cause, which not every reader does
        start = file.read(1024)
    suffix = path.suffix.lower()
    if suffix not in READERS:
        suffix = next((own for mark, own in SIGNATURES.items() if start.startswith(mark)), suffix)
    if suffix == ".npy":
        return Npy(path, array_name)
    if suffix == ".npz":
        arrays = Npz(path)
        return Sparse(path, array_name) if {"format", "shape", "data"} <= set(arrays) else arrays
    if suffix in READERS:
        return READERS[suffix](path)
    if suffix not in TEXT and (b"\0" in start or start.startswith(b"\x80")):
        raise ValueError(
            f"{path} is not of a format that tcrjax reads. Save it as .npz, .npy, .safetensors, "
            ".parquet, .arrow, .csv, .tsv, .jsonl or .h5ad. Pickles, such as .pt and .pkl, can run "
            "code and are never loaded."
        )
    return Delimited(path, array_name)
