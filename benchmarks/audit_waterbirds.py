"""Audit LEACE and INLP on Waterbirds, under random maps of condition number up to 1,000."""

import jax
import numpy as np
from common import load, machine, parser

import tcrjax as tcr

ERASERS = {"LEACE": tcr.erasers.leace, "INLP": tcr.erasers.inlp}


def show(name, result):
    print(f"\n{name}: equivariant {result.equivariant}, control passes {result.control_passes}")
    print(f"largest change of an MSE score: {result.score_change:.1e}")
    print("depths", result.depths, "AUROC in the original coordinates", result.baseline_auroc)
    for index, condition in enumerate(result.conditions):
        low, high = result.auroc_interval[index, -1]
        print(
            f"condition {condition:4.0f}: discrepancy {result.discrepancies[index].max():.1e}, "
            f"AUROC {result.auroc[index]}, change at the last rank {low:+.3f} to {high:+.3f}"
        )


def float32_scores(features, concepts, key):
    """The audit works in float64. This is how far rounding alone moves the scores in float32."""
    scores = tcr.describe(features, concepts).scores
    for condition in (1, 10, 100, 1000):
        maps = (
            tcr.audit.random_map(features.shape[1], condition, key=k)
            for k in jax.random.split(key, 3)
        )
        change = max(abs(tcr.describe(features @ m, concepts).scores - scores).max() for m in maps)
        print(f"float32, condition {condition:4}: MSE scores change by {change:.1e}")


if __name__ == "__main__":
    features, concept, task, split = load(parser(__doc__).parse_args().data, "waterbirds")
    key = jax.random.key(0)
    np.set_printoptions(precision=3)
    print(machine())
    for name, eraser in ERASERS.items():
        show(name, tcr.audit.equivariance(eraser, features, concept, key=key, roles=split))
    float32_scores(features, {"concept": concept, "task": task}, key)
    for name, roles in {"the official split": split, "drawn roles": None}.items():
        attack = tcr.audit.fresh_attacker(
            tcr.erasers.leace, features, concept, key=key, roles=roles
        )
        low, high = attack.envelope.low, attack.envelope.high
        print(f"LEACE, {name}: AUROC {attack.auroc:.3f}, {attack.verdict} {low:.3f} to {high:.3f}")
