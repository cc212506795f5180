"""Triga's side of the language model's rows, with the `math_grpo` recipe and the `hf` engine."""

import asyncio
import json
import math
from pathlib import Path

import torch
import work

from gpu import shapes, workload
from gpu.job import Job
from gpu.timing import Timings, from_steps, time_calls
from gpu.workload import Call, TextSizes
from triga import builders
from triga.batch import ActionTable, Batch, DecisionTable, EpisodeTable, TokenTable
from triga.cli import commands
from triga.config import recipes
from triga.device import Compute
from triga.ragged import Columns, Ragged
from triga.workers import roles
from triga_envs import End, Spec

RECIPE = "math_grpo"


def decode(job: Job) -> Timings:
    """Time reading the prompts and sampling. A random model almost never stops before the limit."""
    sizes = TextSizes.of(job)
    config = recipes.load(RECIPE, _settings(job, sizes))
    compute = Compute.detect(config.trainer.precision, gpu=not job.tiny)
    engine = builders.engine(config).build(roles.build_engine_policy(config, _spec(sizes), compute), compute)

    def request(call: Call) -> tuple[Columns, torch.Tensor]:
        keys = call.number * sizes.rows + torch.arange(sizes.rows)
        return {"prompt": _ragged(workload.prompts(call, sizes))}, keys

    with asyncio.Runner() as loop:

        def act(request: tuple[Columns, torch.Tensor]) -> int:
            decisions = loop.run(engine.act(*request, config.rollout.temperature))
            return int(decisions.lengths.sum())

        return time_calls(workload.calls(job), request, act)


def train(job: Job, completion_tokens: int) -> Timings:
    """Time whole updates on one group: the forward and backward passes, the clipping and the optimiser's step."""
    sizes = TextSizes.of(job, groups=1, completion_tokens=completion_tokens)
    settings = _settings(
        job,
        sizes,
        f"rollout.max_new_tokens={workload.longest(sizes.completion_tokens)}",
        "trainer.max_logprob_gap=100",  # The sampler's log-probs are made up.
    )
    config = recipes.load(RECIPE, settings)
    spec = _spec(sizes)
    compute = Compute.detect(config.trainer.precision, gpu=not job.tiny)
    trainer = builders.trainer(config).build(roles.build_policy(config, spec, compute), compute)
    trainer.memory_dry_run(spec)

    def update(batch: Batch) -> int:
        # Every batch is labelled as version 0, which is on-policy only for step 1.
        trainer.train_step(batch, 1)
        return len(batch.tokens.logprob)

    return time_calls(workload.calls(job), lambda call: _batch(job, call, sizes), update)


def grpo_step(job: Job) -> Timings:
    """Time the steps of a plain training run, by its own metrics."""
    calls = workload.calls(job)
    run = Path(job.scratch, "run")
    settings = _settings(
        job,
        TextSizes.of(job),
        f"run.dir={run}",
        f"run.steps={len(calls)}",
        "run.save_every=0",
        "run.max_restarts=0",
        "rollout.shuffle=false",
    )
    commands.train(RECIPE, settings)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return from_steps(calls, [line["time/step"] for line in lines if "time/step" in line])


def _settings(job: Job, sizes: TextSizes, *settings: str) -> list[str]:
    """Write the questions that the recipe needs, and return its overrides."""
    data = Path(job.scratch, "questions.jsonl")
    lines = [json.dumps({"question": question, "answer": "1"}) for question in workload.questions(job, sizes)]
    data.write_text("\n".join(lines) + "\n")
    return [
        f"policy.path={job.model}",
        f"data.train={data}",
        "data.chat=false",
        "data.instruction=''",
        f"reward.function={work.__file__}:reward",
        "reward.processes=0",
        "placement=single",
        "run.eval_every=0",
        f"rollout.groups={sizes.groups}",
        f"rollout.group_size={sizes.group_size}",
        f"rollout.max_new_tokens={sizes.completion_tokens}",
        f"engine.batch_decisions={sizes.rows}",
        *settings,
        *job.overrides,
    ]


def _spec(sizes: TextSizes) -> Spec:
    return Spec(
        tasks=["task"],
        train=range(1),
        eval=range(0),
        eval_episodes=0,
        shapes={"prompt": ()},
        longest={"prompt": workload.longest(sizes.prompt_tokens)},
        max_decisions=1,
    )


def _batch(job: Job, call: Call, sizes: TextSizes) -> Batch:
    """Return a batch as a collector would. It is made up, since sampling cannot give completions of chosen lengths."""
    completions = _ragged(workload.completions(call, sizes))
    rewards = torch.from_numpy(workload.rewards(call, sizes.rows))
    numbers = torch.arange(sizes.rows)
    ones = torch.ones_like(numbers)
    zeros = torch.zeros_like(numbers)
    uniform_logprob = -math.log(shapes.qwen(job.tiny)["vocab_size"])
    return Batch(
        episodes=EpisodeTable(
            num_decisions=ones,
            number=numbers,
            group=numbers // sizes.group_size,
            task=zeros,
            seed=zeros,
            end=torch.full_like(numbers, End.TERMINATED),
            bootstrap=zeros.float(),
            flaw=zeros,
            length=completions.lengths,
            total_reward=rewards.double(),
            success=zeros.bool(),
        ),
        decisions=DecisionTable(num_actions=ones, version=zeros),
        actions=ActionTable(num_tokens=completions.lengths, reward=rewards),
        tokens=TokenTable(torch.full((len(completions.values),), uniform_logprob)),
        inputs={"prompt": _ragged(workload.prompts(call, sizes)), "completion": completions},
    )


def _ragged(rows: list[list[int]]) -> Ragged:
    values = torch.tensor([token for row in rows for token in row])
    return Ragged.of(values, torch.tensor([len(row) for row in rows]))
