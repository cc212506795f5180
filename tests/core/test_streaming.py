"""Collection under lag: one queue of groups, slots that go at their own pace, and new weights in mid-completion."""

import asyncio
import json
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import metrics, same, train, weights, write_model
from compiled_path import prompts
from jobs import Job
from ranks import collect
from spies import spy
from triga import RunError, seeds
from triga.config import recipes
from triga.device import Compute
from triga.results.folder import read_state
from triga.rollout.engine import ActOptions, Batching, HFEngine
from triga.runner.group_queue import Cursor, GroupQueue
from triga.training.torch_trainer import TorchTrainer
from triga.workers import roles, trace
from triga.workers.session import Session
from triga_embodied.policies.mlp import MLP
from walk import InlineEnv

MERGED = ActOptions(Batching.MERGED)
CPU = Compute(torch.device("cpu"), torch.float32)


def simulate(durations, flat, steps, per_step, max_lag, rounds, slots, stops_after):
    """Run a queue against a clock, and start afresh from the cursor after some steps. Return each step's selection."""
    selections, cursor = [], Cursor()
    while len(selections) < steps:
        queue = GroupQueue(cursor, len(selections), steps, per_step, max_lag, rounds)
        clock, running, versions = 0, {}, {}
        while len(selections) < steps:
            while len(running) < slots and (group := queue.issue()) is not None:
                running[group], versions[group] = clock + durations(group), queue.version
            if selection := queue.take():
                assert all(len(selections) - versions[group] <= max_lag for group in selection.groups)
                selections.append(selection)
                cursor, queue.version = queue.cursor, len(selections)
                settled = [group for each in selections for group in (*each.groups, *each.filtered)]
                assert sorted([*settled, *cursor.open]) == list(range(cursor.issued))
                if len(selections) in stops_after:
                    break
            else:
                clock = running.pop(group := min(running, key=running.get))
                queue.finish(group, is_flat=flat(group))
    return selections, cursor


@given(st.data(), st.integers(1, 12), st.integers(1, 4), st.integers(0, 5), st.integers(0, 2), st.integers(1, 9))
def test_every_group_is_trained_once_in_time_or_filtered_or_open(data, steps, per_step, max_lag, rounds, slots):
    durations, flat = (
        lambda group, each=each: data.draw(each) for each in (st.sampled_from([1, 2, 20]), st.booleans())
    )
    stops_after = data.draw(st.sets(st.integers(1, steps)))
    selections, cursor = simulate(durations, flat, steps, per_step, max_lag, rounds, slots, stops_after)
    assert {len(each.groups) for each in selections} == {per_step} and not cursor.open


@given(st.integers(0, 999), st.integers(1, 12), st.integers(1, 64), st.sets(st.integers(1, 60), max_size=9))
def test_long_episodes_are_not_under_represented(seed, max_lag, slots, stops_after):
    """At any step, all that has been trained on is the schedule so far, but for what the lag lets wait."""
    is_long = [random.Random(seed * 999 + group).random() < 1 / 16 for group in range(60 * 8)]
    selections, _ = simulate(
        lambda group: 20 if is_long[group] else 1, lambda _: False, 60, 8, max_lag, 0, slots, stops_after
    )
    trained = [group for each in selections for group in each.groups]
    assert sum(is_long[group] for group in trained) == sum(is_long)
    for step in range(60):
        assert stops_after or set(range((step - max_lag) * 8)) <= set(trained[: step * 8])


def test_a_step_takes_the_groups_that_finished_first_until_a_slow_one_is_due():
    selections, _ = simulate(lambda group: 99 if group == 0 else 1, lambda _: False, 4, 2, 2, 0, 2, ())
    assert [sorted(each.groups) for each in selections] == [[1, 2], [3, 4], [0, 5], [6, 7]]


@pytest.fixture
def batches(monkeypatch):
    seen = []
    spy(monkeypatch, TorchTrainer, "train_step", lambda trainer, batch, step: seen.append((step, batch)))
    return seen


@pytest.fixture(params=["overlapping", "taking turns"])
def timing(request, monkeypatch):
    """Taking turns is what one process does on a GPU."""
    if request.param == "taking turns":
        plan = Session.plan
        monkeypatch.setattr(Session, "plan", lambda *given: replace(plan(*given), sleepers=("trainer", "engine")))
    return request.param


@pytest.mark.parametrize("algorithm", ["grpo", "ppo", "dapo"])
def test_a_run_trains_each_group_once_within_its_lag(recipe, algorithm, timing, batches, tmp_path):
    settings = [f"algorithm={algorithm}", "run.max_lag=2", "run.steps=6", "run.eval_every=3", "env.shards=2"]
    lines = train(tmp_path, recipe, *settings, "rollout.record=3")[1:]
    trained = Counter(number for _, batch in batches for number in batch.episodes.number.tolist())
    filtered = sum(line.get("filtered_groups", 0) for line in lines)
    state = read_state(tmp_path / "checkpoints/step_6")
    assert (
        set(trained.values()) == {1} and len(trained) == 4 * (state["issued"] - filtered) and not state["open_groups"]
    )
    assert all(step - 1 - batch.decisions.version.min() <= 2 for step, batch in batches)
    assert all(0 <= line["mean_lag"] <= line["lag"] <= 2 for line in lines) and "eval/success" in lines[2]
    assert not same(weights(tmp_path, 1), weights(tmp_path, 6))


def test_at_learning_rate_0_lag_changes_no_episode(recipe, batches, tmp_path, monkeypatch):
    """So partitions, merged calls and refilled rows all give each episode what it gets in lockstep."""
    monkeypatch.setattr(MLP, "adapt", lambda *_: None)  # Running statistics move at any learning rate.
    episodes = []
    simulators = ["env.processes=2", "env.num_envs=4"] if "robot" in recipe.name else ["engine.batch_decisions=3"]
    for lag in (0, 3):
        train(
            tmp_path / str(lag), recipe, "algorithm=ppo", "optim.lr=0", f"run.max_lag={lag}", "run.steps=4", *simulators
        )
        whole = batches[0][1].concat([batch for _, batch in batches])
        episodes.append(whole.select(whole.episodes.number.argsort()))
        batches.clear()
    lockstep, streamed = episodes
    assert streamed.episodes.task.equal(lockstep.episodes.task) and streamed.episodes.end.equal(lockstep.episodes.end)
    torch.testing.assert_close(streamed.actions.reward, lockstep.actions.reward)
    torch.testing.assert_close(streamed.tokens.logprob, lockstep.tokens.logprob, atol=1e-4, rtol=0)


def test_steps_go_on_while_one_partition_is_stuck(robot, batches, tmp_path, monkeypatch):
    step, start = InlineEnv.step, InlineEnv.__init__

    def in_partitions(env, make, slots, rules):
        start(env, make, slots, rules)
        env.spec = replace(env.spec, partitions=[range(slot, slot + 1) for slot in range(slots)])

    async def held(env, slots, chunks):
        while slots[0] == 0 and len(batches) < 3:
            await asyncio.sleep(0.001)
        return await step(env, slots, chunks)

    monkeypatch.setattr(InlineEnv, "__init__", in_partitions)
    monkeypatch.setattr(InlineEnv, "step", held)
    train(tmp_path, robot, "run.max_lag=3", "run.steps=5", "run.eval_every=0", "run.timeout_s=20")
    assert [0 in batch.episodes.group for _, batch in batches] == [False, False, False, True, False]


def test_an_error_in_a_partition_or_in_the_engine_ends_the_run(robot, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RunError("it broke")

    for owner, name in ((InlineEnv, "step"), (MLP, "act")):
        with monkeypatch.context() as patch, pytest.raises(RunError, match="it broke"):
            patch.setattr(owner, name, fail)
            train(tmp_path / name, robot, "run.max_lag=1", "run.eval_every=0")


def test_the_engine_makes_one_call_for_the_requests_that_wait(robot, monkeypatch):
    config, sizes = recipes.load(str(robot), ["engine.batch_decisions=4"]), []
    spec, _ = collect(config)
    engine, states = HFEngine(config.engine, roles.build_policy(config, spec, CPU), CPU), torch.randn(6, 2)
    whole = asyncio.run(engine.act({"state": states}, torch.arange(6), 1.0))
    spy(monkeypatch, MLP, "act", lambda policy, obs, keys: sizes.append(len(keys)))

    async def ask():
        parts = torch.arange(6).split([1, 2, 1, 2])
        return await asyncio.gather(*(engine.act({"state": states[rows]}, rows, 1.0, MERGED) for rows in parts))

    merged = whole.concat(asyncio.run(ask()))
    torch.testing.assert_close((merged.chunks, merged.tokens), (whole.chunks, whole.tokens))
    assert sizes == [4, 2]


@pytest.fixture
def decoding(text, tmp_path, untraced, request):
    """An `hf` engine with 8 rows, whose completions have many lengths, and its policy."""
    model = write_model(tmp_path, getattr(request, "param", "llama"), eos_token_id=[1, 2, 3])
    settings = [f"policy.path={model}", "rollout.max_new_tokens=150", "engine.batch_decisions=8", "algorithm=ppo"]
    config = recipes.load(str(text), settings)
    policy = roles.build_policy(config, None, CPU)
    return HFEngine(config.engine, policy, CPU), policy


ROWS = [tuple(range(10, 11 + row // 2 * 7)) for row in range(24)]


def submit_each(engine):
    keys = seeds.key(torch.arange(len(ROWS)))
    asked = (
        engine.act({"prompt": prompts([row])}, key[None], 0.9, MERGED) for row, key in zip(ROWS, keys, strict=True)
    )
    return asyncio.gather(*asked)


@pytest.mark.parametrize("decoding", ["llama", "deepseek_v3"], indirect=True)
def test_finished_rows_are_refilled_and_no_completion_changes(decoding):
    (engine, policy), steps = decoding, []
    expected = asyncio.run(engine.act({"prompt": prompts(ROWS)}, seeds.key(torch.arange(len(ROWS))), 0.9))
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: steps.append(ids[0].shape[1] == 1))

    async def ask():
        return await submit_each(engine)

    refilled = expected.concat(asyncio.run(ask()))
    assert refilled.chunks.tuples() == expected.chunks.tuples()
    torch.testing.assert_close(refilled.tokens["logprob"], expected.tokens["logprob"], atol=1e-4, rtol=0)
    assert sum(steps) < 0.9 * expected.lengths.view(3, 8).amax(1).sum()


@pytest.mark.parametrize("sleeps", [False, True])
def test_each_token_has_the_logprob_of_the_version_that_sampled_it(sleeps, decoding):
    engine, policy = decoding
    first = {name: tensor.detach().clone() for name, tensor in policy.tensors().items()}
    versions = [first, *({name: t + 0.03 * torch.randn_like(t) for name, t in first.items()} for _ in range(3))]

    async def ask_and_update():
        asked = submit_each(engine)
        for version in (1, 2, 3):
            while not any(each.request for each in engine._batcher._running.copy().values()):
                await asyncio.sleep(0)
            for call in (engine.pause, engine.sleep, engine.wake) if sleeps else ():
                await call()
            await engine.load([versions[version]], version)
            await engine.resume()
        return await asked

    answers = asyncio.run(ask_and_update())
    made = answers[0].concat(answers)
    assert max(len(each.tokens["version"].unique()) for each in answers) >= 3
    assert all(each.version == each.tokens["version"][0] for each in answers)
    for version, tensors in enumerate(versions):
        asyncio.run(engine.load([tensors], version))
        is_close = (policy.score(made.inputs, 0.9, False)["logprob"].values - made.tokens["logprob"]).abs() < 1e-4
        assert is_close[made.tokens["version"] == version].all() and not is_close.all()


@pytest.mark.slow
@pytest.mark.parametrize("after", ["run.max_lag=3", "run.max_lag=0"])
def test_no_group_is_lost_or_repeated_across_a_kill(after, robot, batches, tmp_path):
    settings = [robot, "run.save_every=2", "run.eval_every=0", "env.processes=2", "algorithm=grpo"]
    with Job(tmp_path, *settings, "run.max_lag=3", "run.steps=100000") as job:
        job.until_step(5)
        job.process.kill()
        job.process.wait()
    state = read_state(job.folder.checkpoint(job.folder.latest()))
    assert state["open_groups"] and state["issued"] - len(state["open_groups"]) == 2 * state["step"]
    train(tmp_path, *settings, after, f"run.steps={state['step'] + 6}")
    trained = sorted(group for _, batch in batches for group in batch.episodes.group.unique().tolist())
    assert trained == [*state["open_groups"], *range(state["issued"], 2 * (state["step"] + 6))]


@pytest.mark.slow
def test_partial_rollouts_and_two_ranks_on_ray(text, tmp_path):
    model = write_model(tmp_path / "model", eos_token_id=[1, 2])
    places = [
        "placement.take_turns=true",
        "placement.trainer=cpu:2",
        "run.max_lag=3",
        "run.steps=6",
        "run.eval_every=3",
    ]
    with Job(tmp_path / "run", text, f"policy.path={model}", "rollout.max_new_tokens=200", *places) as job:
        job.ends(0)
    lines = metrics(tmp_path / "run")[1:]
    assert all(line["lag"] <= 3 and line["grad_norm"] > 0 for line in lines)
    assert any(line["mean_lag"] % 1 for line in lines)
    assert all(json.loads(line).get("perf/fetched_mb", 1) > 0 for line in (tmp_path / "run/metrics.jsonl").open())


@pytest.mark.long
def test_an_engine_with_over_a_thousand_paused_requests_wakes_again(text, tmp_path):
    sizes = ["rollout.groups=2", "env.num_envs=1200", "rollout.max_new_tokens=2", "engine.batch_decisions=8"]
    lag = ["placement.take_turns=true", "run.max_lag=200", "run.steps=1000", "run.eval_every=0", "run.timeout_s=60"]
    with Job(tmp_path, text, *sizes, *lag) as job:
        job.until_step(3)
        job.process.kill()
    assert "Restart" not in job.output


def test_a_paused_request_is_neither_work_nor_overdue(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(trace, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: 0.0))
    tracer, seen = trace.Tracer(), []
    with tracer.span("act"):
        for call, seconds in (("pause", 100), ("resume", 2)):
            with tracer.span(call):
                clock.now += 1
            clock.now += seconds
            seen.append(tracer.heartbeat()[1:3])
    assert seen == [(1, []), (4, [("act", 2)])]


def test_a_reward_that_takes_lists_gets_whole_groups(text, tmp_path):
    (tmp_path / "own.py").write_text(
        "def reward(prompts, completions, **_):\n"
        "    return [10 * len(completions) + len(set(map(str, prompts)))] * len(prompts)\n"
    )
    lines = train(tmp_path / "run", text, f"reward.function={tmp_path}/own.py:reward", "run.max_lag=2", "run.steps=4")
    assert [line["reward"] for line in lines[1:]] == [41] * 4
