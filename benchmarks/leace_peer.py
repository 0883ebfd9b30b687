"""LEACE beside the `concept-erasure` package: do the outputs agree, and which fit is faster?"""

import numpy as np
import torch
from common import DATA_SETS, load, machine, parser, race
from concept_erasure import LeaceEraser

import tcrjax as tcr

# Its defaults add shrinkage and an absolute cut, which the definition of LEACE does not have.
PLAIN = {"shrinkage": False, "constrain_cov_trace": False, "svd_tol": 1e-8}


def measure(features, concept, train):
    x, c = features[train], concept[train]

    def theirs(dtype):
        return LeaceEraser.fit(
            torch.from_numpy(x).to(dtype), torch.from_numpy(c).to(dtype), **PLAIN
        )

    expected = theirs(torch.float64)(torch.from_numpy(features).double()).numpy()
    error = np.abs(tcr.erasers.leace(x, c)(features) - expected).max() / features.std()
    moved = np.abs(features - expected).max() / features.std()
    assert error < 1e-3 < moved
    times = race(
        {"ours": lambda: tcr.erasers.leace(x, c), "theirs": lambda: theirs(torch.float32)}, 21
    )
    ours, peer = times["ours"][1], times["theirs"][1]
    return (
        f"largest difference {error:.1e} of the features' spread (the edit moves {moved:.1f}); "
        f"warm fit {ours * 1e3:.1f} ms against {peer * 1e3:.1f} ms, {peer / ours:.2f}x as fast"
    )


def main():
    arguments = parser(__doc__).parse_args()
    print(machine())
    for name in DATA_SETS:
        features, concept, _, split = load(arguments.data, name)
        print(f"{name}: {measure(features, concept, split == 'train')}")


if __name__ == "__main__":
    main()
