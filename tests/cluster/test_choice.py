"""`placement=auto` and `triga plan RUN`: the costs that a trace shows, the times that they predict, and the choice."""

import json
import shutil
from dataclasses import replace
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import train
from spies import spy
from triga import UserError
from triga.cli import commands
from triga.cluster import choice
from triga.cluster.costs import CallCost, Costs, predict
from triga.cluster.placement import Cluster, place
from triga.config import recipes
from triga.results.folder import RunFolder
from triga.runner import trial
from triga.training.torch_trainer import TorchTrainer
from triga.workers import local
from triga.workers.measured_costs import Trace
from walk import InlineEnv

FREE = CallCost(0, 0)
COSTS = Costs(FREE, FREE, FREE, collected=640, trained=640, occupancy=1, sync_s=0, switch_s=0)
"""Ten turns of the 64 slots below."""


def pushing(*overrides):
    return recipes.load("maniskill_ppo_mlp", ["env.device=auto", "env.num_envs=64", "rollout.horizon=10", *overrides])


def best(config, costs, cluster=Cluster(1, 4)):  # noqa: B008
    return choice.rank(config, choice.candidates(config, cluster), costs)[0][0].settings


@given(st.floats(0, 10), st.floats(0, 1), st.lists(st.integers(1, 99), min_size=1))
def test_a_fit_finds_the_line_or_at_least_its_mean(fixed_s, row_s, rows):
    fitted = CallCost.fit(rows, [fixed_s + row_s * each for each in rows])
    mean = sum(rows) / len(rows)
    assert fitted.seconds(mean) == pytest.approx(fixed_s + row_s * mean, abs=1e-6) and min(fitted) > -1e-9
    if max(rows) >= 2 * min(rows):
        assert fitted == pytest.approx((fixed_s, row_s), abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ([], (10 * (1.6 + 2) + 16 + 0.5 + 3, 36, 16, 3.5)),
        (["run.max_lag=1"], (55.5, 36, 16, 3.5)),
        (["placement=disaggregated"], (84 + 32 + 0.5, 84, 32, 0.5)),
        (["placement=disaggregated", "run.max_lag=1"], (84.5, 84, 32, 0.5)),
        (["placement=disaggregated", "env.shards=2"], (64 + 32 + 0.5, 64, 32, 0.5)),
    ],
)
def test_a_step_is_predicted_from_each_roles_share(settings, seconds):
    """Apart, one GPU simulates, one decides and two train. Two collectors then keep the simulator's GPU busy."""
    costs = replace(
        COSTS, env=CallCost(0, 0.1), engine=CallCost(2, 0), trainer=CallCost(0, 0.1), sync_s=0.5, switch_s=3
    )
    config = pushing(*settings)
    assert predict(config, place(config, Cluster(1, 4)), costs) == pytest.approx(seconds)


def test_the_choice_follows_the_costs_and_the_lag():
    slow_calls = replace(COSTS, engine=CallCost(2, 0), trainer=CallCost(0, 0.1))
    assert best(pushing(), slow_calls) == "placement=collocated"
    apart = "placement=disaggregated placement.trainer={} placement.engine={} placement.env={}"
    assert best(pushing("run.max_lag=1"), slow_calls) == apart.format("1-3", 0, 0)
    slow_rows = replace(COSTS, env=CallCost(0, 0.1), trainer=CallCost(20, 0))
    assert best(pushing("run.max_lag=1"), slow_rows) == apart.format(3, "0-2", "0-2")


@pytest.mark.slow
@given(st.integers(1, 3), st.integers(0, 8), st.sampled_from(["auto", "cpu"]))
def test_every_candidate_is_what_its_settings_give(nodes, gpus, device):
    config = pushing(f"env.device={device}")
    options = choice.candidates(config, Cluster(nodes, gpus))
    assert options[0].settings == "placement=collocated" and (len(options) > 1) == (nodes * gpus > 1)
    assert len({each.settings for each in options}) == len(options)
    again = pushing(f"env.device={device}", *options[-1].settings.split())
    assert place(again, Cluster(nodes, gpus)) == options[-1].plan


def test_only_what_fits_in_memory_is_chosen_among():
    config, cluster = pushing("policy.width=16000", "run.max_lag=1"), Cluster(1, 4)
    needs = sorted(each.gpu_gb for each in choice.candidates(config, cluster))
    config.cluster.gpu_gb = needs[3]
    assert 4 <= len(choice.candidates(config, cluster)) < len(needs)
    config.cluster.gpu_gb = needs[0] - 0.1
    with pytest.raises(UserError, match=f"no placement fits .* need {needs[0]:.1f} GB"):
        choice.candidates(config, cluster)


@pytest.fixture(scope="module")
def finished(robot, tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("finished"), robot, "run.steps=3", "placement=auto")
    return RunFolder(folder)


def test_costs_are_read_from_a_trace(tmp_path):
    """Each step has turns of 64 and 16 rows. The first step, an evaluation and an earlier start do not count."""
    workers = ["runner", "env 0", "engine 0", "trainer 0"]
    start = [{"ph": "M", "name": "process_name", "pid": n, "args": {"name": name}} for n, name in enumerate(workers)]
    start[0]["args"]["cluster"] = {"nodes": 1, "gpus_per_node": 0}
    events, clock = [], 0.0

    def call(pid, name, seconds, rows=0):
        nonlocal clock
        events.append(
            {"ph": "X", "name": name, "pid": pid, "ts": clock * 1e6, "dur": seconds * 1e6, "args": {"rows": rows}}
        )
        clock += seconds + 0.125

    for is_first, slowness in ((True, 7), (False, 7), (True, 9), (False, 1), (False, 1)):
        events += start * is_first
        began = clock
        for rows in (64, 16):
            call(2, "act", slowness * (2 + rows / 8), rows)
            call(1, "step", slowness * (1 + rows / 4), rows)
        call(0, "collected", 0, 80)
        call(3, "train_step", slowness * 40, 80)
        call(2, "load", slowness * 3)
        events.append({"ph": "X", "name": "step", "pid": 0, "ts": began * 1e6, "dur": (clock - began) * 1e6})
        call(1, "step", 99, 1)
    (tmp_path / "trace.json").write_text(json.dumps(events))
    costs = Trace(tmp_path / "trace.json").costs(pushing("env.shards=1"))
    assert [*costs.env, *costs.engine, *costs.trainer] == pytest.approx([1, 1 / 4, 2, 1 / 8, 0, 1 / 2])
    assert (costs.collected, costs.trained, costs.occupancy) == (80, 80, 80 / 128)
    assert (costs.sync_s, costs.turn_s) == pytest.approx((3, 7 * 0.125 / 2))


@pytest.mark.parametrize("settings", [["algorithm=ppo", "rollout.horizon=6", "env.num_envs=8"], ["algorithm=dapo"]])
def test_a_trial_counts_a_whole_step_and_trains_on_it_whatever_the_rewards(settings, robot, tmp_path, monkeypatch):
    step, updates = InlineEnv.step, []

    async def unrewarded(env, slots, chunks):
        taken = await step(env, slots, chunks)
        return taken._replace(rewards=0 * taken.rewards)

    monkeypatch.setattr(InlineEnv, "step", unrewarded)
    spy(monkeypatch, TorchTrainer, "train_step", lambda trainer, batch, step: updates.append(batch))
    config = recipes.load(str(robot), settings)
    trial.write_trace(config, partial(local.launch, place(config, Cluster(1, 0))), tmp_path / "trace.json")
    costs = Trace(tmp_path / "trace.json").costs(config)
    assert costs.trained == len(updates[-1].decisions) and updates[-1].actions.reward.std() > 0
    if config.rollout.horizon:
        assert (costs.collected, costs.occupancy) == (costs.trained, 1)
    else:
        assert costs.collected > costs.trained and len(updates[-1].episodes.group.unique()) == config.rollout.groups


def test_a_run_with_lag_shows_its_steps_size_and_its_tail(robot, tmp_path, monkeypatch):
    sizes = []
    spy(monkeypatch, TorchTrainer, "train_step", lambda trainer, batch, step: sizes.append(len(batch.decisions)))
    train(tmp_path, robot, "run.max_lag=2", "run.steps=4", "env.num_envs=16")
    costs = Trace(tmp_path / "trace.json").costs(recipes.build(str(tmp_path / "config.yaml")))
    assert costs.collected == pytest.approx(sum(sizes[1:]) / 3) and costs.occupancy < 1


def test_with_one_device_auto_is_collocated(finished):
    assert finished.identity()["choices"]["placement"]["name"] == "collocated"


def test_a_finished_run_gives_advice_for_any_cluster(finished, capsys):
    commands.show_plan(str(finished.path), ["cluster.nodes=128", "cluster.gpus_per_node=8", "run.max_lag=1"])
    said = capsys.readouterr().out
    assert "The fastest of 16 placements" in said and "The best is placement=" in said and "-1023" in said


def test_what_cannot_be_advised_on_is_refused(finished, robot, tmp_path):
    with pytest.raises(UserError, match=r"rollout.groups=4 could change what the run's calls cost"):
        commands.show_plan(str(finished.path), ["rollout.groups=4"])
    with pytest.raises(UserError, match=r"cluster.nodes"):
        commands.show_plan(str(finished.path), ["cluster.nodes=0"])
    with pytest.raises(UserError, match=r"Leave out placement.trainer"):
        train(tmp_path / "run", robot, "placement=auto", "placement.trainer=cpu:2")
    copy = RunFolder(shutil.copytree(finished.path, tmp_path / "copy"))
    events = json.loads(copy.trace_file.read_text())
    for text, cause in (
        (json.dumps(events[1:]), "earlier release"),
        (json.dumps(events[:4]), "no whole step"),
        ("[", ""),
    ):
        copy.trace_file.write_text(text)
        with pytest.raises(UserError, match=f"trace.json .*{cause}"):
            commands.show_plan(str(copy.path), [])
