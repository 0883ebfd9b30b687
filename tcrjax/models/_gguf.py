"""Write steering vectors as a control vector for llama.cpp."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import numpy as np

from tcrjax.core import staging
from tcrjax.exporting import ExportCheck, check_export
from tcrjax.pretrained import require_packages


def write_control_vector(
    path: str | PathLike[str], vectors: Mapping[int, np.ndarray], architecture: str, about: str
) -> ExportCheck:
    """llama.cpp adds `direction.N` to the output of block N, counted from 0."""
    require_packages("gguf", extras="export")
    import gguf

    target = Path(path).resolve()
    with staging(target.parent, str(path)) as folder:
        writer = gguf.GGUFWriter(folder / target.name, "controlvector")
        writer.add_description(about)
        writer.add_string("controlvector.model_hint", architecture or "unknown")
        writer.add_int32("controlvector.layer_count", len(vectors))
        for layer, vector in vectors.items():
            writer.add_tensor(f"direction.{layer}", vector)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        read = {
            own.name: np.array(own.data) for own in gguf.GGUFReader(folder / target.name).tensors
        }
        found = np.stack([read[f"direction.{layer}"] for layer in vectors])
        judged = np.stack(list(vectors.values()))
        return check_export("gguf", f"its {len(vectors)} layers", found, judged, 0)
