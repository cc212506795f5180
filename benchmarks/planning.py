"""Time the planner on 1,024 GPUs, against 8: python benchmarks/planning.py"""

import timeit
from functools import partial

from triga.cluster.estimate import describe
from triga.cluster.placement import Cluster, place
from triga.config import Config, recipes


def plan(config: Config, nodes: int) -> str:
    return describe(config, place(config, Cluster(nodes, 8)))


if __name__ == "__main__":
    for preset in ("collocated", "disaggregated", "hybrid"):
        config = recipes.load("maniskill_ppo_mlp", [f"placement={preset}", "env.num_envs=4096"])
        small, large = (min(timeit.repeat(partial(plan, config, nodes), number=1)) for nodes in (1, 128))
        print(f"{preset}: {large * 1e3:.0f} ms for 1,024 GPUs, {large / small:.0f} times as long as for 8")
