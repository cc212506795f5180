"""What the tests of the compiled path share: one life of an engine and a trainer, to live on either path."""

import asyncio
from functools import partial

import numpy as np
import pytest
import torch

import vlas
from common import ARCHITECTURES, same, write_model
from ranks import build, collect, moments, relative_error
from triga import perf, seeds
from triga.config import recipes
from triga.device import Compute
from triga.ragged import Ragged
from triga.rollout.engine import HFEngine
from triga.training import sharding
from triga.workers import roles

EXACT = ["optim.beta1=0", "optim.eps=1e-4", "trainer.precision=float32", "trainer.max_logprob_gap=99"]
ADAPTED = ["policy.lora_rank=2", "algorithm.kl_coef=0.1", "trainer.gradient_checkpointing=true"]
STOPS = list(range(1, 8))
CASES = {
    **{architecture: [] for architecture in ARCHITECTURES},
    "llama, critic": ["algorithm=ppo", "algorithm.entropy_coef=0.1"],
    "llama, LoRA": [*ADAPTED, "optim.lr=0.03"],
    "openvla": [],
    "openvla_oft": ADAPTED,
    "pi0": ["optim.epochs=2"],
    "pi05": ["policy.freeze=nothing", "policy.noise=flow_noise", "policy.cameras=1"],
    "smolvla": ["optim.epochs=2"],
    "groot": ["optim.epochs=2"],
    "mlp": [],
    "mlp, flow": ["policy.head=flow"],
    "mlp, tokens": ["policy.head=tokens"],
}
TEXTS = ["open the top drawer", "pick up the black bowl between the plate and the ramekin", "go"]


def prompts(rows):
    return Ragged.of(torch.tensor([token for row in rows for token in row]), torch.tensor([len(row) for row in rows]))


def prepare(case, request, folder, *further):
    """The case's config on the plain path and on the compiled one, and the spec, batch and observations for both."""
    name, settings = case.partition(",")[0], [*EXACT, *CASES[case], *further]
    if name in vlas.FAMILIES:
        recipe = request.getfixturevalue("vla")(name)
        settings += ["optim.lr=1e-4", "env.steps=1"]
    elif name == "mlp":
        recipe = request.getfixturevalue("robot")
    else:
        recipe = request.getfixturevalue("text")
        settings += [f"policy.path={write_model(folder / name, name, eos_token_id=STOPS)}", "rollout.max_new_tokens=12"]
    plain, compiled = (recipes.load(str(recipe), [*settings, f"policy.compile={on}"]) for on in (False, True))
    spec, batch = collect(plain)
    if name in vlas.FAMILIES:
        cameras = {key: torch.rand(3, *shape).mul(255).byte() for key, shape in spec.shapes.items() if "image" in key}
        obs = cameras | {"state": torch.rand(3, *spec.shapes["state"]), "instruction": vlas.words(TEXTS)}
    else:
        obs = {key: batch.inputs[key] for key in spec.shapes}
    return plain, compiled, (spec, batch, obs)


def live(config, spec, batch, obs, folder, gpu=False):
    """Decide, update, sleep, resume in a new trainer, update again, and decide with the new weights."""
    compute, before = Compute.detect(config.trainer.precision, gpu=gpu), perf.read_usage().compilations
    engine = HFEngine(config.engine, roles.build_engine_policy(config, spec, compute), compute)
    act = partial(engine.act, obs, seeds.key(torch.arange(len(next(iter(obs.values()))))), 0.9)
    decisions = [asyncio.run(act()), asyncio.run(act())]

    trainer = build(config, spec, gpu)
    trainer.memory_dry_run(spec)
    results, gradients = [trainer.train_step(batch, 1)], [moments(trainer)]
    folder.mkdir(exist_ok=True)
    trainer.save(folder)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    resumed = build(config, spec, gpu)
    resumed.restore(folder, resume=True)
    resumed.sleep()
    resumed.wake()
    results.append(resumed.train_step(batch, 2))
    gradients.append(moments(resumed))

    asyncio.run(engine.load(resumed.weights(), 2))
    decisions.append(asyncio.run(act()))
    asyncio.run(engine.sleep())
    asyncio.run(engine.wake())
    decisions.append(asyncio.run(act()))
    compilers = [policy.compiler for policy in (engine._policy, trainer.policy, resumed.policy)]
    return {
        "chunks": [made.chunks.tuples() if isinstance(made.chunks, Ragged) else made.chunks for made in decisions],
        "tokens": [made.tokens for made in decisions],
        "metrics": [result.metrics | {"model_flops": result.model_flops} for result in results],
        "gradients": gradients,
        "compiled": all(compiler.enabled for compiler in compilers),
        "captures": engine._policy.compiler.captures,
        "compilations": perf.read_usage().compilations - before,
        "sharded": any(map(sharding.is_sharded, resumed.policy.parameters())),
    }


def check(compiled, plain, tolerance=2e-3):
    """Blocks are compiled with `fullgraph`, so a graph break would have switched the compiled path off."""
    assert compiled["compiled"] and not plain["compiled"] and plain["compilations"] == 0
    assert not same(plain["tokens"][0], plain["tokens"][2])
    for name in ("chunks", "tokens"):
        torch.testing.assert_close(compiled[name], plain[name], atol=tolerance, rtol=0)
    for step in range(2):
        assert plain["metrics"][step]["grad_norm"] > 0
        assert relative_error(compiled["gradients"][step], plain["gradients"][step]) < tolerance
        assert compiled["metrics"][step] == pytest.approx(plain["metrics"][step], rel=tolerance, abs=tolerance / 10)


CPU = Compute(torch.device("cpu"), torch.float32)


def language_model(text, *settings):
    return roles.build_policy(recipes.load(str(text), settings), None, CPU)


def groups(count, prompt, mean_length, seed=0):
    """Groups of 8, whose completions vary in length as real ones do."""
    rng = np.random.default_rng(seed)
    asked = [tuple(rng.integers(3, 99, prompt).tolist()) for _ in range(count)]
    lengths = (mean_length * rng.lognormal(-0.18, 0.6, 8 * count)).astype(int) + 2
    return [row for row in asked for _ in range(8)], [tuple(rng.integers(3, 99, n).tolist()) for n in lengths]
