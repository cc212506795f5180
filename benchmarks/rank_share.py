"""What one trainer rank does as ranks are added: the bytes that it fetches, and the time that it takes to plan.

usage: .venv/bin/python benchmarks/rank_share.py [bytes|planning ...]
"""

import sys
import tempfile
import timeit
from pathlib import Path

import synthetic
import torch
from ours import SYNTHETIC, train
from work import Trial

from triga import seeds
from triga.batch import ActionTable, Batch, DecisionTable, EpisodeTable
from triga.config import recipes
from triga.device import Compute
from triga.stored_inputs import Places, StoredInputs, Workload
from triga.training.loader import Balance, MicrobatchLoader
from triga.training.ranks import Replica
from triga.workers import roles

DECISIONS, RANKS, TURNS, MINIBATCH = 65_536, 1_024, 8, 16_384


def fetched_bytes() -> None:
    sizes = ["env.image_size=224", "env.steps=4", "rollout.groups=16", "optim.epochs=2", "run.steps=1"]
    for ranks in (1, 2, 4):
        with tempfile.TemporaryDirectory() as folder:
            run = train(Trial("cpu", 0, Path(folder)), SYNTHETIC, *sizes, f"placement.trainer=cpu:{ranks}")
            print(f"{ranks} ranks: a rank fetches {run.metrics()[-1]['perf/fetched_mb']:.2f} MB", flush=True)


class Collected:
    """A collector's part of the batch, whose rows cost nothing to fetch."""

    def read(self, rows: torch.Tensor, names: list[str]):
        return lambda: {"state": torch.zeros(len(rows), 8)}


def planning() -> None:
    """Time the choice of a rank's decisions, their fetch from the collectors, and an epoch's micro-batches."""
    config, compute = recipes.load(SYNTHETIC), Compute(torch.device("cpu"), torch.float32)
    policy = roles.build_policy(config, synthetic.Synthetic(config.env, 1).spec, compute)
    episode, decision = torch.arange(DECISIONS // TURNS), torch.arange(DECISIONS)
    zeros, ones, key = torch.zeros_like(episode), torch.ones_like(decision), seeds.key(0)
    named = dict.fromkeys(("task", "seed", "end", "bootstrap", "flaw", "length", "total_reward", "success"), zeros)
    costs = torch.randint(100, 2000, (DECISIONS,), generator=torch.Generator().manual_seed(0))
    places = Places(decision * RANKS // DECISIONS, decision % (DECISIONS // RANKS), Workload(costs, ones == 0))
    batch = Batch(
        episodes=EpisodeTable(num_decisions=zeros + TURNS, number=episode, group=episode // 8, **named),
        decisions=DecisionTable(ones, ones),
        actions=ActionTable(7 * ones, ones.float()),
        tokens=None,
        inputs=StoredInputs([Collected()] * RANKS, places, ["state"], {}),
    )

    def plan() -> None:
        loader = MicrobatchLoader(batch, policy, compute, Replica(RANKS // 2, RANKS), Balance(MINIBATCH, key))
        planned = [loader.microbatches(decisions, 4) for decisions in loader.minibatches(MINIBATCH, key)]
        assert sum(len(run) for runs in planned for run in runs) == len(loader.own) > 0

    print(
        f"{DECISIONS:,} decisions among {RANKS:,} ranks: {max(timeit.repeat(plan, number=1)):.3f} s, the slowest of 5"
    )


if __name__ == "__main__":
    for name in sys.argv[1:] or ("bytes", "planning"):
        {"bytes": fetched_bytes, "planning": planning}[name]()
