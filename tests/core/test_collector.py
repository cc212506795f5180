import asyncio
from functools import partial

import torch

from collectors import assert_same, collector, with_seeds
from toy import Count, Walk
from triga.algorithms import objective
from triga.bad_values import Flaw
from triga.batch import Batch
from triga.config.algorithm import OnPolicyConfig
from triga.rollout.live_episodes import Acting
from triga.rollout.schedule import training_episodes
from triga_embodied.policies.mlp import MLP
from triga_envs import End, Outcome
from triga_envs.host.process_env import ProcessEnv
from triga_envs.host.rules import Rules
from walk import InlineEnv


class Timekeeper(MLP):
    """Its value of an observation is 10 times the steps that `Count` has taken."""

    def predict(self, inputs):
        return super().predict(inputs)[0], 10 * inputs["state"][:, 1:].expand(-1, self.shape[0])


def returns(batch, credit):
    algorithm = OnPolicyConfig("ppo", credit=credit, gamma=0.5, gae_lambda=1.0)
    return objective.loss_inputs(algorithm, batch, None, None).critic.returns[batch.offsets(credit)[:-1]].tolist()


def test_returns_for_a_termination_and_a_truncation_inside_a_chunk():
    env = InlineEnv(Count, 1)
    batch = asyncio.run(collector(env, 1, Timekeeper).run(with_seeds(3, 103), Acting(1.0)))
    assert batch.episodes.end.tolist() == [End.TERMINATED, End.TRUNCATED]
    assert batch.episodes.success.tolist() == [True, True]  # at the first step, and remembered
    assert batch.decisions.num_actions.tolist() == [2, 1, 2, 1]  # the action after the end is not stored
    assert len(batch.tokens.logprob) == 6 * 2
    assert batch.episodes.bootstrap.tolist() == [0, 30]  # of the final observation; a reset one is worth 0
    assert returns(batch, "action") == [1 + 3.5 / 2, 2 + 3 / 2, 3, 1 + 11 / 2, 2 + 18 / 2, 3 + 30 / 2]
    assert returns(batch, "decision") == [3 + 3 / 2, 3, 3 + 18 / 2, 3 + 30 / 2]
    assert env.simulators[0].observed == 1 + 2 + 3  # at the start, once a decision, and once more to bootstrap


def test_a_horizon_cuts_episodes_which_go_on_in_the_next_batch():
    async def collect():
        worker = collector(InlineEnv(Count, 1), 1, Timekeeper)
        schedule = lambda numbers: with_seeds(5) | {"number": numbers}  # noqa: E731
        return [await worker.advance(schedule, 2, 1.0) for _ in range(2)]

    first, second = asyncio.run(collect())
    assert (first.episodes.end.tolist(), first.episodes.bootstrap.tolist()) == ([End.OPEN], [40])
    assert second.actions.reward.tolist() == [5, 1, 2]
    assert second.episodes.number.tolist() == [0, 1]
    assert (second.episodes.total_reward.tolist(), second.episodes.length.tolist()) == ([15, 3], [5, 2])


def test_open_episodes_survive_an_evaluation_and_a_restore():
    async def collect(interruption):
        worker, batches = collector(InlineEnv(Walk, 5), 5), []
        for _ in range(4):
            batches.append(await worker.advance(partial(training_episodes, InlineEnv(Walk, 1).spec, 0, 1), 2, 1.0))
            if interruption == "evaluation":
                await worker.run(with_seeds(1, 2), Acting(0.0, train=False))
            if interruption == "restore":
                state, worker = worker.state(), collector(InlineEnv(Walk, 5), 5)
                worker.restore(*state)
        return Batch.concat(batches)

    unbroken = asyncio.run(collect(None))
    assert set(unbroken.episodes.end.tolist()) == set(End) - {End.LOST}
    assert_same(asyncio.run(collect("evaluation")), unbroken)
    assert_same(asyncio.run(collect("restore")), unbroken)


def test_an_episode_that_ends_early_in_a_replay_starts_again():
    async def collect():
        worker = collector(InlineEnv(Count, 1), 1)
        await worker.advance(lambda numbers: with_seeds(9), 2, 1.0)
        worker.restore(*worker.state())
        return await worker.advance(lambda numbers: with_seeds(3), 2, 1.0)

    assert asyncio.run(collect()).actions.reward.tolist() == [1, 2, 3]


def test_episodes_do_not_depend_on_slots_or_processes_and_a_group_shares_only_its_start():
    episodes = training_episodes(InlineEnv(Walk, 1).spec, 0, 4, torch.arange(12))

    async def collect(slots, processes):
        env = await ProcessEnv.start(Walk, Rules(2), slots, processes)
        try:
            return await collector(env, slots).run(episodes, Acting(1.0))
        finally:
            await env.close()

    batch = asyncio.run(collect(1, 1))
    assert_same(asyncio.run(collect(7, 3)), batch, rtol=1e-5, atol=1e-6)
    first = batch.offsets("episode", "decision")[:-1]
    assert len(batch.inputs["state"][first].unique(dim=0)) == 3
    assert len(batch.inputs["chunk"][first].unique(dim=0)) == 12


def test_a_reward_that_is_not_a_number_marks_its_episode_and_is_not_kept():
    class Broken(Walk):
        def step(self, action):
            return Outcome(float("nan"), End.TERMINATED, False)

    batch = asyncio.run(collector(InlineEnv(Broken, 1), 1).run(with_seeds(1), Acting(1.0)))
    assert batch.episodes.flaw.tolist() == [Flaw.REWARD] and batch.actions.reward.tolist() == [0]
