"""The cost of a TCR-DIS step, as a multiple of its MLP's own forward and backward pass."""

import jax
import jax.numpy as jnp
from common import load, machine, parser, race

import tcrjax as tcr

STEPS = 200


def main():
    arguments = parser(__doc__).parse_args()
    features, concept, task, split = load(arguments.data, "waterbirds")
    features, concept, task = (column[split == "train"] for column in (features, concept, task))
    key = jax.random.key(0)
    network, rows = tcr.mlp(features.shape[1], key=key), jnp.asarray(features)

    @jax.jit
    def network_alone(network, rows):
        def step(network, _):
            gradient = jax.grad(lambda n: (n.apply(rows) ** 2).mean())(network)
            return jax.tree.map(
                lambda weight, slope: weight - 1e-3 * slope, network, gradient
            ), None

        return jax.lax.scan(step, network, length=STEPS)[0]

    # The whole call is timed, so its checks, scaling and first probes count against the step.
    times = race(
        {
            "MLP alone": lambda: network_alone(network, rows),
            "TCR-DIS": lambda: tcr.erasers.tcr_dis(
                features, concept, task=task, key=key, steps=STEPS, then=None
            ),
        },
        rounds=3,
    )
    print(f"{features.shape[0]} x {features.shape[1]}, {machine()}")
    for name, (compiling, warm) in times.items():
        print(f"{name:10} {warm / STEPS * 1e3:6.1f} ms a step, {compiling:5.1f} s to compile")
    print(f"ratio {times['TCR-DIS'][1] / times['MLP alone'][1]:.2f}")


if __name__ == "__main__":
    main()
