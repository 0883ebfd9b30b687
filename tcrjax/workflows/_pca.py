"""Principal components of the train rows, as a first stage of an eraser."""

import numpy as np

from tcrjax.erasers import Eraser, pca

from ._dataset import TRAIN, Dataset


def reduce_width(data: Dataset, components: int | None) -> tuple[Dataset, Eraser | None]:
    """The data in its leading components, centred and not whitened, and the map to them."""
    if components is None:
        return data, None
    features, _, _ = data.rows(TRAIN)
    most = min(len(features) - 1, features.shape[1])
    if not 1 <= components <= most:
        raise ValueError(f"--pca must be from 1 to {most} for these train rows, not {components}.")
    reduction = pca(features, components)
    note = f"Reduced to {components} principal components; 'unedited' figures are of those."
    return data.noting(note, features=np.asarray(reduction(data.features))), reduction
