"""The lockstep driver of ManiSkill's GPU back end, on a CPU: over one real instance, and over a row of toys."""

from functools import partial
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from collectors import assert_same, collector, with_seeds
from driving import driving, same
from toy import Count
from triga.batch import Batch
from triga.rollout.live_episodes import Acting
from triga_envs import End
from triga_envs.adapters import maniskill
from triga_envs.adapters.maniskill.batched import Batched
from triga_envs.adapters.maniskill.draws import RowDraws
from triga_envs.adapters.maniskill.multitask import BatchedMultiTask
from triga_envs.host.rules import Rules
from triga_envs.host.thread_env import ThreadEnv
from walk import InlineEnv


class Counts:
    """`Count` in lockstep, with as much of a ManiSkill task as `Batched` touches. It reuses its buffer."""

    name, time_limit, action_shape, partial_resets = "counts", 7, (2,), True
    about = MappingProxyType({"controller": "steps"})
    held_out = True
    saturation_limits = state_names = action_names = ()

    def __init__(self, slots):
        self.state, self.resets = torch.zeros(slots, 2), []
        self.info = {}
        everyone = torch.ones(slots, dtype=torch.bool)
        self.env = SimpleNamespace(
            device=torch.device("cpu"),
            num_envs=slots,
            scene=SimpleNamespace(_reset_mask=everyone),
            agent=SimpleNamespace(controller=SimpleNamespace(reset=self._reset_controller)),
            _episode_seed=np.zeros(slots, dtype=np.int64),
            _batched_episode_rng=SimpleNamespace(rngs=[np.random.RandomState() for _ in range(slots)]),
            close=lambda: None,
        )

    def _reset_controller(self):
        self.resets.append(self.env.scene._reset_mask.nonzero().flatten().tolist())

    def reset(self, options):
        rows = options["env_idx"]
        self.state[rows, 0], self.state[rows, 1] = torch.tensor(self.env._episode_seed[rows.tolist()]).float(), 0
        self.env.agent.controller.reset()

    def step(self, actions):
        self.state[:, 1] += 1
        return self.state[:, 1].clone(), self.state[:, 1] >= self.state[:, 0], self.state[:, 1] == 1

    def observe(self):
        return {"state": self.state}

    def states(self):
        return self.state + torch.arange(len(self.state))[:, None]

    def instructions(self):
        return None


class Limited(Count):
    def time_limit(self, task):
        return 7


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(1, 4), st.sampled_from(["terminate", "truncate"])
)
def test_lockstep_slots_give_the_batch_that_separate_ones_do(lengths, chunk, early_end):
    rules = Rules(chunk, early_end=early_end)
    with driving(ThreadEnv.start(partial(Batched, Counts(3), rules))) as driver:
        ours = driver.run(collector(driver.env, 3).run(with_seeds(*lengths), Acting(1.0)))
        assert_same(ours, driver.run(collector(InlineEnv(Limited, 3, rules), 3).run(with_seeds(*lengths), Acting(1.0))))


def test_a_partial_reset_leaves_other_controllers_alone_and_unequal_groups_are_named(caplog):
    task = Counts(3)
    with driving(ThreadEnv.start(partial(Batched, task, Rules(), grouped=True))) as driver:
        driver.reset({1: (0, 50)})
        assert task.resets[-1] == [1] and task.env.scene._reset_mask.all() and not caplog.records
        driver.reset({2: (0, 50)})
    assert "do not start alike" in caplog.text


def test_a_task_that_resets_only_as_a_whole_is_never_reset_under_an_open_episode():
    task, lengths = Counts(3), torch.tensor([2, 5, 3, 4, 1, 6, 2, 2, 2, 2, 2, 2])

    def schedule(numbers):
        return with_seeds(*lengths[numbers].tolist()) | {"number": numbers}

    with driving(ThreadEnv.start(partial(Batched, task, Rules(), partial_resets=False))) as driver:
        worker, batches = collector(driver.env, 3), []
        for _ in range(3):
            batches.append(driver.run(worker.advance(schedule, 3, 1.0)))
            assert driver.run(
                worker.run(with_seeds(3, 1, 2, 4), Acting(0.0, train=False))
            ).episodes.length.tolist() == [
                3,
                1,
                2,
                4,
            ]
    episodes = Batch.concat(batches).episodes
    ended = episodes.end == End.TERMINATED
    assert sorted(episodes.number[ended].tolist()) == list(range(9)) and all(rows == [0, 1, 2] for rows in task.resets)
    assert torch.equal(episodes.length[ended], lengths[episodes.number[ended]])


def draw(seeds):
    from mani_skill.envs.utils import randomization

    rows = len(seeds)
    with RowDraws(torch.tensor(seeds)):
        for _ in range(rows):  # as a sampler does until every row fits
            torch.rand(rows)
        return {
            "turn": randomization.random_quaternions(rows),
            "uniform": randomization.uniform(2.0, 3.0, (rows, 500)),
            "in place": torch.empty(rows, 500).uniform_(2, 3),
            "normal": torch.normal(2.5, 12**-0.5, (rows, 500)),
            "randn": 2.5 + torch.randn(rows, 500) * 12**-0.5,
            "integers": 2.25 + torch.randint(3, 5, (rows, 500)) % 2 / 2,
        }


def test_each_rows_draws_come_from_its_own_seed():
    maniskill.make("PushCube-v1")
    many, few = draw([7, 8, 9, 7, 2**31 - 1]), draw([9, 7])
    for name, rows in many.items():
        torch.testing.assert_close(rows[[2, 3]], few[name])
        assert torch.equal(rows[0], rows[3]) and len(rows.unique(dim=0)) == 4
        assert name == "turn" or (abs(rows.mean() - 2.5) < 0.03 and abs(rows.std() - 0.27) < 0.03)
    assert not torch.equal(many["uniform"], many["in place"])


def test_starts_do_not_depend_on_the_layout_of_a_tasks_file():
    def starts(source):
        exec(source, scope := {"torch": torch})
        with RowDraws(torch.tensor([7, 8])):
            return scope["reset"]()

    plain = starts("def reset():\n    return [torch.rand(2), torch.rand(2)]")
    spaced = starts("\n\ndef reset():\n    # Two draws.\n\n    a = torch.rand(2)\n    return [a, torch.rand(\n2)]")
    assert torch.equal(torch.stack(plain), torch.stack(spaced))
    pinned = [0.4897, 0.0052, 0.2308, 0.9851]  # If these change, so does every fixed evaluation on a GPU.
    assert torch.stack(plain).flatten().tolist() == pytest.approx(pinned, abs=1e-4)


def test_a_loop_that_only_another_row_enters_shifts_no_later_draw():
    def goal(seeds):
        with RowDraws(torch.tensor(seeds)):
            place, rounds = torch.rand(len(seeds)), 0
            while (place < 0.3).any():
                place, rounds = torch.where(place < 0.3, torch.rand(len(seeds)), place), rounds + 1
            return float(torch.rand(len(seeds))[0]), rounds

    beside = [[goal([seed, other]) for other in range(20)] for seed in range(12)]
    assert all(len({drawn for drawn, _ in results}) == 1 for results in beside)
    assert any(len({rounds == 0 for _, rounds in results}) == 2 for results in beside)


def test_a_task_that_rebuilds_its_scene_at_each_reset_still_does_and_is_reset_as_a_whole(monkeypatch):
    maniskill.make("PushCube-v1")
    from mani_skill.utils.registration import EnvSpec

    from triga_envs.adapters.maniskill.task import ManiSkillTask

    def build_on_the_cpu(registered, **settings):
        given.append(settings)
        return build(registered, **settings | {"sim_backend": "physx_cpu", "render_backend": "cpu"})

    given, build = [], EnvSpec.make
    monkeypatch.setattr(EnvSpec, "make", build_on_the_cpu)
    peg, cube = (ManiSkillTask(name, backend="physx_cuda") for name in ("PegInsertionSide-v1", "PushCube-v1"))
    assert given[0]["sim_backend"] == "physx_cuda" and peg.env.reconfiguration_freq == 1
    assert cube.partial_resets and not peg.partial_resets


@pytest.mark.long
@pytest.mark.parametrize("pixels", [False, True])
def test_one_real_instance_under_the_lockstep_driver(pixels, tmp_path):
    maniskill.make("PushCube-v1")
    from triga_envs.adapters.maniskill.task import ManiSkillTask

    def build():
        task = ManiSkillTask("PickCube-v1", pixels=pixels, kwargs={"enhanced_determinism": True})
        task.env.get_language_instruction = lambda: ["lift the cubé"]
        return Batched(task, Rules(4, max_steps=6), grouped=True)

    actions = np.random.default_rng(0).uniform(-1, 1, (8, 8))
    with driving(ThreadEnv.start(build)) as driver:
        first, chunks = driver.play((0, 5), actions, 4, record={0: f"{tmp_path}/film"})
        other, (again, singles) = driver.reset({0: (0, 6)})[0], driver.play((0, 5), actions, 1)
    assert (
        same(first, again) and not same(first, other) and first.get("instruction", "lift the cubé") == "lift the cubé"
    )
    assert [(reply["end"], len(reply["rewards"])) for reply in chunks] == [(End.OPEN, 4), (End.TRUNCATED, 2)]
    np.testing.assert_allclose(chunks[-1]["obs"]["state"], singles[-1]["obs"]["state"], atol=1e-3)
    assert ("image" in first) == ("instruction" in first) == pixels and (tmp_path / "film.mp4").stat().st_size > 1000


class Doubled(Counts):
    """Another task, with a wider state, and a number in its `info`."""

    name, time_limit = "doubled", 3

    def step(self, actions):
        reward, over, success = super().step(actions)
        self.info = {"paid": reward}
        return 2 * reward, over, success

    def observe(self):
        return {"state": self.state.repeat(1, 2)}


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(1, 9)), min_size=1, max_size=9), st.integers(1, 3))
def test_slots_move_freely_between_the_scenes_of_several_tasks(episodes, chunk):
    tasks, seeds = map(torch.tensor, zip(*episodes, strict=True))
    with driving(ThreadEnv.start(partial(BatchedMultiTask, [Counts(3), Doubled(3)], Rules(chunk), Batched))) as driver:
        batch = driver.run(collector(driver.env, 3).run(with_seeds(*seeds.tolist()) | {"task": tasks}, Acting(1.0)))
    lengths = seeds.minimum(torch.tensor([7, 3])[tasks])
    assert torch.equal(batch.episodes.length, lengths)
    assert torch.equal(batch.episodes.total_reward.long(), (1 + tasks) * lengths * (lengths + 1) // 2)
    first_states = batch.inputs["state"][batch.offsets("episode", "decision")[:-1]].tolist()
    assert first_states == [[seed, 0, seed * task, 0, 1 - task, task] for task, seed in episodes]
    if tasks.any():
        expected = ((lengths + 1) / 2).double().where(tasks == 1, torch.nan)
        torch.testing.assert_close(batch.episodes.measures["info/paid"], expected, equal_nan=True)


def test_with_cameras_each_slot_is_told_its_task():
    tasks = [Counts(3), Doubled(3)]
    for task in tasks:
        task.observe = lambda task=task: {"state": task.state, "image": torch.zeros(3, 4, 4, 3, dtype=torch.uint8)}
    tasks[0].instructions = lambda: ["count a", "count b", "count c"]
    with driving(ThreadEnv.start(partial(BatchedMultiTask, tasks, Rules(), Batched))) as driver:
        seen = driver.reset({0: (1, 5), 1: (0, 6), 2: (1, 7)})
    assert [(obs["instruction"], obs["state"][0]) for obs in seen.values()] == [
        ("doubled", 5),
        ("count b", 6),
        ("doubled", 7),
    ]
