"""Start a plan's workers empty, and print where Ray and each say that it is: python -m empty_workers RECIPE ..."""

import asyncio
import json
import os
import sys
import tempfile
from pathlib import Path

import walk  # noqa: F401  registers env=walk
from triga.config import recipes
from triga.workers.session import session


def where(_):
    import ray

    return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"]


async def locate(config, plan, folder):
    import ray

    from triga.cluster import reservation
    from triga.workers.on_ray import launch

    async with (
        reservation.reserve(plan, config, folder, lambda: None, ranked=False) as reserved,
        launch.spawn_workers(plan, config, reserved, folder) as workers,
    ):
        bundles = ray.util.placement_group_table(reserved.group)["bundles_to_node_id"]
        numbers = {bundles[bundle]: node for bundle, node in enumerate(reserved.machines)}
        found = await asyncio.gather(*(worker.call(where) for worker in workers.values()))
        return {placed.name: [numbers[node], gpus] for placed, (node, gpus) in zip(workers, found, strict=True)}


if __name__ == "__main__":
    config = recipes.load(sys.argv[1], sys.argv[2:])
    with session(60) as cluster, tempfile.TemporaryDirectory() as folder:
        placements = asyncio.run(locate(config, cluster.plan(config), Path(folder)))
    print(json.dumps(placements))
