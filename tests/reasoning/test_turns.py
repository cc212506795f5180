"""Turns that extend one another are trained as one sequence."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import write_model
from ranks import build, collect, moments, on_ranks, relative_error
from triga.config import recipes
from triga.ragged import Ragged
from triga_reasoning.model import turns
from updates import EXACT, check, update

CHATTER = """
class Chatter:
    def __init__(self, length):
        self.length = length

    def reset(self, task):
        self.left = 16 - task["seed"] % 3
        return "a" * self.length

    def step(self, reply):
        self.left -= 1
        return (reply + "b" * self.length)[: self.length], sum(map(ord, reply)) % 7 / 7, not self.left
"""


@pytest.fixture
def chatting(tmp_path):
    """Gives the settings of a run whose episodes have 14 to 16 turns."""

    def config(*settings, architecture="llama", length=20):
        (tmp_path / "chatter.py").write_text(CHATTER)
        sizes = {"max_position_embeddings": 8192} if architecture == "llama" else {}
        own = [f"policy.path={write_model(tmp_path / 'model', architecture, sizes=sizes)}", *EXACT]
        own += [f"env.id={tmp_path / 'chatter.py'}:Chatter", f"env.kwargs.length={length}", "rollout.turns=16"]
        own += ["rollout.groups=2", "rollout.group_size=2", "rollout.max_new_tokens=4", "data.max_prompt_tokens=400"]
        return recipes.load("text_grpo", [*own, *settings])

    return config


def gradient_and_tokens(config, spec, batch):
    """The gradient of a step's last update, and the tokens that went into the model, with padding."""
    trainer, fed = build(config, spec), []
    trainer.policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].numel()))
    result = trainer.train_step(batch, 1)
    assert result.metrics["logprob_gap"] < 1e-4 < result.metrics["grad_norm"]
    return moments(trainer), sum(fed), result.model_flops


def episode_tokens(batch):
    last_turns = batch.offsets("episode", "decision")[1:] - 1
    return int((batch.inputs["prompt"].lengths + batch.inputs["completion"].lengths)[last_turns].sum())


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", []),
        ("llama", ["policy.compile=true"]),
        ("llama", ["algorithm=ppo", "algorithm.entropy_coef=0.1", "trainer.microbatch_tokens=100"]),
        ("gpt2", ["algorithm=gspo"]),
    ],
)
def test_merged_turns_give_the_gradient_of_separate_ones(architecture, settings, chatting, monkeypatch, untraced):
    config = chatting(*settings, architecture=architecture)
    spec, batch = collect(config)
    merged, fed, flops = gradient_and_tokens(config, spec, batch)
    monkeypatch.setattr(turns, "continues", lambda inputs: torch.zeros(len(inputs["prompt"]), dtype=torch.bool))
    separate, fed_separately, separate_flops = gradient_and_tokens(config, spec, batch)
    assert relative_error(merged, separate) < 1e-4
    assert fed <= 1.1 * episode_tokens(batch) < fed_separately / 5 and flops < separate_flops / 4


def test_minibatches_keep_an_episodes_turns_together(chatting):
    config = chatting("rollout.groups=12", "optim.minibatch_decisions=128", "optim.lr=0", length=4)
    spec, batch = collect(config)
    assert gradient_and_tokens(config, spec, batch)[1] < 1.2 * episode_tokens(batch)


@pytest.mark.slow
def test_two_ranks_give_one_processs_gradient(chatting, tmp_path):
    config = chatting("rollout.groups=1", "rollout.group_size=3", "trainer.microbatch_tokens=100")
    work = partial(update, config, *collect(config))
    check(on_ranks(2, {"step": work}, tmp_path / "ranks")[0]["step"], work())


some_ids = partial(st.lists, st.integers(0, 1), max_size=3)


@given(st.lists(st.tuples(st.booleans(), some_ids(), some_ids(min_size=1)), min_size=1, max_size=6))
def test_each_written_token_has_its_own_past_in_its_sequence(decisions):
    prompts, completions = [], []
    for goes_on, added, completion in decisions:
        prompts.append([*prompts[-1], *completions[-1], *added] if goes_on and prompts else [0, *added])
        completions.append(completion)
    inputs = {
        name: Ragged.of(torch.tensor([id for row in rows for id in row]), torch.tensor(list(map(len, rows))))
        for name, rows in (("prompt", prompts), ("completion", completions))
    }

    def histories(prompts, completions):
        return [(*p, *c[: n + 1]) for p, c in zip(prompts, completions, strict=True) for n in range(len(c))]

    merged = turns.merge(inputs)
    all_tokens = histories(merged.prompts, merged.completions)
    assert [all_tokens[index] for index in merged.own_tokens] == histories(prompts, completions)
    assert len(merged.prompts) <= 1 + sum(not goes_on for goes_on, _, _ in decisions[1:])
