"""LEACE beside the `concept-erasure` package, in float64, on the three erasure sets."""

import numpy as np
import torch
from common import DATA_SETS, load, machine, parser
from concept_erasure import LeaceEraser

import tcrjax as tcr

# Its defaults add shrinkage and an absolute cut, which the definition of LEACE does not have.
PLAIN = {"shrinkage": False, "constrain_cov_trace": False, "svd_tol": 1e-8}


def measure(features, concept, train):
    rows, labels = torch.from_numpy(features).double(), torch.from_numpy(concept).double()
    expected = LeaceEraser.fit(rows[train], labels[train], **PLAIN)(rows).numpy()
    ours = tcr.erasers.leace(features[train], concept[train])(features)
    error, moved = (np.abs(x - expected).max() / features.std() for x in (ours, features))
    assert error < 1e-3 < moved
    return f"largest difference {error:.1e} of the features' spread (the edit moves {moved:.1f})"


def main():
    arguments = parser(__doc__).parse_args()
    print(machine())
    for name in DATA_SETS:
        features, concept, _, split = load(arguments.data, name)
        print(f"{name}: {measure(features, concept, split == 'train')}")


if __name__ == "__main__":
    main()
