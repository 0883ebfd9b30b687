"""Principal components of the train rows, as a first stage of an eraser."""

import jax.numpy as jnp
import numpy as np

from tcrjax.editing import Affine, Scale
from tcrjax.erasers import Eraser, make_eraser
from tcrjax.numerics import moments

from ._dataset import TRAIN, Dataset


def reduce_width(data: Dataset, components: int | None) -> tuple[Dataset, Eraser | None]:
    """The data in its leading components, centred and not whitened, and the map to them."""
    if components is None:
        return data, None
    features, concepts, _ = data.rows(TRAIN)
    most = min(len(features) - 1, features.shape[1])
    if not 1 <= components <= most:
        raise ValueError(f"--pca must be from 1 to {most} for these train rows, not {components}.")
    summary = moments(features, concepts)
    _, vectors = np.linalg.eigh(np.asarray(summary.covariance, float))
    basis = jnp.asarray(vectors[:, ::-1][:, :components], summary.mean.dtype)
    stages = (
        Scale(summary.mean, jnp.ones_like(summary.mean)),
        Affine(basis, jnp.zeros_like(basis[0])),
    )
    reduction = make_eraser("pca", stages, components=components)
    note = f"Reduced to {components} principal components; 'unedited' figures are of those."
    return data.noting(note, features=np.asarray(reduction(data.features))), reduction
