"""Real policies and batches, and trainer ranks in processes of their own to give them to."""

import asyncio
import os
import pickle
from datetime import timedelta

import torch
import torch.distributed as dist

from triga import builders
from triga.cluster.placement import Cluster, place
from triga.device import Compute
from triga.runner import collection
from triga.runner.group_queue import Cursor
from triga.training import sharding
from triga.workers import local, roles


def collect(config):
    """The environment's spec, and a first batch."""

    async def run():
        async with local.launch(place(config, Cluster(1, 0)), config) as runtime:
            return runtime.spec, (await collection.gather(config, runtime, Cursor()))[0].batch()

    return asyncio.run(run())


def build(config, spec, gpu=False):
    compute = Compute.detect(config.trainer.precision, gpu=gpu)
    policy = roles.build_policy(config, spec, compute, meta_init=sharding.is_needed(config.trainer))
    return builders.trainer(config).build(policy, compute)


def started(config, spec, load=None, gpu=False):
    """A trainer that has been through all that comes before a step, and its weights from before it slept."""
    trainer = build(config, spec, gpu)
    trainer.memory_dry_run(spec)
    if load:
        trainer.restore(load, resume=True)
    before = tensors(trainer)
    trainer.sleep()
    trainer.wake()
    return trainer, before


def moments(trainer):
    """Adam's first moments, whole. With `optim.beta1=0` they are the last gradient."""
    state = trainer._optimizer.state()
    device = trainer.compute.device
    return {
        key: sharding.full_tensor(tensor, device).cpu().clone() for key, tensor in state.items() if key.endswith("avg")
    }


def tensors(trainer):
    return {name: tensor.cpu().clone() for bucket in trainer.weights() for name, tensor in bucket.items()}


def relative_error(actual, expected):
    """A parameter that had no gradient counts as having one of zero."""
    squares = sum(float((actual[name] - expected.get(name, 0)).square().sum()) for name in actual)
    assert expected.keys() <= actual.keys()
    return (squares / sum(float(tensor.square().sum()) for tensor in expected.values())) ** 0.5


def _rank(rank, count, folder, gpu):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if gpu:
        torch.cuda.set_device(rank)
    store = dist.FileStore(str(folder / "store"), count)
    Compute.detect("float32", gpu=gpu).join_ranks(store, rank, count, timedelta(minutes=3))
    results = {name: work() for name, work in pickle.loads((folder / "work").read_bytes()).items()}
    (folder / f"{rank}").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


def on_ranks(count, work, folder, gpu=False):
    """Run each of the named functions on every rank. Returns each rank's results."""
    folder.mkdir(exist_ok=True)
    (folder / "work").write_bytes(pickle.dumps(work))
    torch.multiprocessing.spawn(_rank, (count, folder, gpu), nprocs=count)
    return [pickle.loads((folder / f"{rank}").read_bytes()) for rank in range(count)]
