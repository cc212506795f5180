"""A collector with a simple policy, for tests of environments."""

import torch

from triga import seeds
from triga.config import HFEngineConfig
from triga.device import Compute
from triga.rollout.collector import Collector
from triga.rollout.engine import HFEngine
from triga_embodied.config import MLPConfig
from triga_embodied.policies.mlp import MLP


def collector(env, slots, policy=MLP):
    torch.manual_seed(0)
    engine = HFEngine(
        HFEngineConfig(), policy(MLPConfig(), env.spec, critic=True), Compute(torch.device("cpu"), torch.float32)
    )
    return Collector(env, engine, range(slots), slots)


def with_seeds(*starts):
    numbers = torch.arange(len(starts))
    return {
        "number": numbers,
        "group": numbers,
        "task": 0 * numbers,
        "seed": torch.tensor(starts),
        "key": seeds.key(numbers),
    }


def columns(batch):
    tables = {name: table for name, table in vars(batch).items() if table is not None}
    return {name: table if name == "inputs" else vars(table) for name, table in tables.items()}


def assert_same(first, second, **tolerance):
    torch.testing.assert_close(columns(first), columns(second), **(tolerance or {"rtol": 0, "atol": 0}))
