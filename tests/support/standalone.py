"""What the tests of vLLM and SGLang share: their settings on a CPU, and an engine beside the trainer's policy."""

import asyncio
import os
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pytest
import torch

from common import write_model
from triga import builders, seeds
from triga.config import recipes
from triga.device import Compute
from triga.ragged import Ragged
from triga.rollout.engine import ActOptions
from triga.weights import buckets
from triga.workers import roles

ENGINES = [pytest.param("vllm", marks=pytest.mark.vllm), pytest.param("sglang", marks=pytest.mark.sglang)]
GPU = torch.cuda.is_available()
ON_CPU = {
    "vllm": ["kv_cache_memory_bytes=200000000", "block_size=32"],
    "sglang": [
        "max_total_tokens=4096",
        "attention_backend=torch_native",
        "lora_backend=torch_native",
        "disable_overlap_schedule=true",
    ],
}
CPU_VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # its one worker then shares the scheduler's process, as on a GPU
    "SGLANG_USE_CPU_ENGINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
STOPS = [1, *range(40, 48)]
BIASED = {"do_sample": True, "top_k": 2, "top_p": 0.5, "temperature": 0.3, "repetition_penalty": 5.0}
"""A generation config that would show at once, if it counted."""


def settings(engine):
    """The overrides that choose an engine. Without a GPU, this also sets the variables that it needs."""
    if not GPU:
        os.environ.update(CPU_VARIABLES)
    own = [] if GPU else [f"engine.kwargs.{setting}" for setting in ON_CPU[engine]]
    return [f"engine={engine}", "engine.eager=true", "engine.batch_decisions=64", "trainer.precision=float32", *own]


def write_wide_model(folder, architecture="llama", stops=STOPS, **sizes):
    """vLLM's kernels for the CPU are compiled for heads of size 64."""
    sizes = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 64, "initializer_range": 0.1, **sizes}
    return write_model(folder, architecture, sizes=sizes, eos_token_id=stops, **BIASED)


@dataclass
class Pair:
    """An engine, and the policy that a trainer would hold."""

    engine: Any
    policy: Any
    run: Any
    version: int = 0

    def acting(self, prompts, temperature=1.0, keys=None, **options):
        lengths = torch.tensor([len(prompt) for prompt in prompts])
        obs = {"prompt": Ragged.of(torch.tensor([token for prompt in prompts for token in prompt]), lengths)}
        keys = seeds.key(torch.arange(len(prompts))) if keys is None else keys
        return self.engine.act(obs, keys, temperature, ActOptions(**options))

    def act(self, *arguments, **options):
        return self.run(self.acting(*arguments, **options))

    @torch.no_grad()
    def gap(self, decisions, temperature=1.0):
        """The largest difference between the engine's log-probs and the trainer's."""
        scores = self.policy.score(decisions.inputs, temperature, entropy=False)["logprob"].values
        return float((scores - decisions.tokens["logprob"]).abs().max())

    @torch.no_grad()
    def disturb(self):
        self.version += 1
        generator = torch.Generator().manual_seed(self.version)
        for tensor in self.policy.tensors().values():
            tensor += 0.05 * torch.randn(tensor.shape, generator=generator)

    def loading(self):
        """In buckets so small that they part the tensors which an engine fuses. Each is spoilt once it has gone."""

        def lent():
            for bucket in buckets(self.policy.tensors().items(), 40_000):
                copies = {name: tensor.clone() for name, tensor in bucket.items()}
                yield dict(copies)
                for tensor in copies.values():
                    tensor.fill_(torch.nan)

        return self.engine.load(lent(), self.version)

    def update(self):
        self.disturb()
        self.run(self.loading())


@contextmanager
def started(recipe, engine, *overrides):
    config = recipes.load(str(recipe), [*settings(engine), *overrides])
    policy = roles.build_policy(config, None, Compute.detect("float32", gpu=False))
    with asyncio.Runner() as runner:
        stack, starting = (
            AsyncExitStack(),
            builders.engine(config).start(Compute.detect("float32", gpu=GPU), sleeps=True),
        )
        try:
            yield Pair(runner.run(stack.enter_async_context(starting)), policy, runner.run)
        finally:
            runner.run(stack.aclose())
