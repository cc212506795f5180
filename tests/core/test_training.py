"""Whole runs of both workloads, through the one runner."""

import json
import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from common import ON_POLICY, ROOT, same, train, weights
from triga import RunError
from triga.algorithms import Scoring
from triga.config import recipes
from triga.training.torch_trainer import TorchTrainer
from triga.weights import buckets

CONTRACT = {"step", "reward", "success", "loss/policy", "grad_norm", "clip_fraction", "logprob_gap", "lag"}
CONTRACT |= {"env_steps", "tokens", "time/step", "time/collect", "time/train", "time/sync", "eval/success"}


@pytest.mark.parametrize("algorithm", ON_POLICY)
def test_every_algorithm_changes_the_policy(recipe, algorithm, tmp_path):
    lines = train(tmp_path, recipe, f"algorithm={algorithm}", "run.eval_every=0")
    assert all(line["grad_norm"] > 0 for line in lines)
    before, after = weights(tmp_path, 1), weights(tmp_path, 2)
    actor = [name for name in before if name.endswith("weight") and "value_head" not in name]
    assert actor and not any(torch.equal(before[name], after[name]) for name in actor)


@pytest.mark.parametrize("algorithm", ON_POLICY)
def test_every_algorithm_learns_to_walk(robot, algorithm, tmp_path):
    settings = ["run.steps=15", "run.save_every=0", "rollout.groups=8", "env.num_envs=32", "optim.lr=1e-2"]
    lines = train(tmp_path, robot, f"algorithm={algorithm}", "eval.episodes=32", *settings)
    assert lines[0]["eval/success"] < 0.2 and lines[-1]["eval/success"] > 0.7


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [name for name in ON_POLICY if name != "sft"])
def test_every_algorithm_learns_to_write_fewer_letters(text, algorithm, tmp_path):
    settings = ["run.steps=25", "run.save_every=0", "run.eval_every=0", "rollout.group_size=16", "optim.lr=1e-2"]
    rewards = [line["reward"] for line in train(tmp_path, text, f"algorithm={algorithm}", *settings)]
    assert rewards[0] < 0.06 and rewards[-1] > 0.08


def test_fine_tuning_teaches_a_language_model_its_answers(text, tmp_path):
    settings = ["warmup.episodes=5", "warmup.epochs=150", "warmup.lr=1e-2", "rollout.max_new_tokens=12", "run.steps=0"]
    (line,) = train(tmp_path, text, f"data.eval={text.parent / 'train.jsonl'}", "run.allow=[train_on_eval]", *settings)
    assert (line["eval/success"], line["eval/cut_off"], line["warmup/expert_success"]) == (1, 0, 1)
    transcript = json.loads((tmp_path / "episodes/step_0/episode_2.json").read_text())
    assert (transcript["prompt"], transcript["completion"]) == ("train +1+1<turn>A:", "\\boxed{2}")


def test_the_run_folder_keeps_its_contract(recipe, tmp_path, capsys):
    train(tmp_path, recipe, "run.keep_checkpoints=1")
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [0, 1, 2] and lines[2].keys() >= CONTRACT
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_2"]
    before, after = (json.loads((tmp_path / f"eval/step_{step}.json").read_text()) for step in (0, 2))
    assert after["success"] == lines[2]["eval/success"]
    assert after["episodes"][0].keys() >= {"task", "seed", "success", "return", "length"}
    assert [(e["task"], e["seed"]) for e in before["episodes"]] == [(e["task"], e["seed"]) for e in after["episodes"]]
    assert recipes.load(str(tmp_path / "config.yaml")) == recipes.load(str(recipe), ["run.keep_checkpoints=1"])
    out, err = capsys.readouterr()
    assert not out and re.search(r"success: [\d.]+% at step 0, [\d.]+% at step 2", err) and str(tmp_path) in err


@pytest.mark.slow
def test_a_seed_fixes_a_run(recipe, tmp_path):
    first, again, other = (train(tmp_path / f"{n}", recipe, f"run.seed={seed}") for n, seed in enumerate((1, 1, 2)))
    assert first == again and same(weights(tmp_path / "0", 2), weights(tmp_path / "1", 2))
    assert first[1]["reward"] != other[1]["reward"]


@pytest.mark.parametrize("temperature", [0.6, 1.0, 1.6])
def test_at_learning_rate_zero_nothing_is_clipped(recipe, temperature, tmp_path):
    settings = ["optim.lr=0", "optim.epochs=2", "optim.minibatch_decisions=3", "run.eval_every=0"]
    for line in train(tmp_path, recipe, "algorithm=gspo", f"rollout.temperature={temperature}", *settings):
        assert line["logprob_gap"] < 1e-5 and line["clip_fraction"] == 0 and line["grad_norm"] > 0


def test_a_sampler_that_disagrees_stops_the_run_before_any_update(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(TorchTrainer, "_scoring", Scoring(temperature=0.3))
    with pytest.raises(RunError, match=r"trainer\.max_logprob_gap"):
        train(tmp_path, recipe)
    assert not list((tmp_path / "checkpoints").iterdir())


def test_the_critic_can_learn_alone_at_first(robot, tmp_path):
    train(tmp_path, robot, "optim.critic_only_steps=2", "run.steps=3")
    first, second, third = (weights(tmp_path, step) for step in (1, 2, 3))
    assert not torch.equal(first["value_head.4.weight"], second["value_head.4.weight"])
    assert torch.equal(first["actor.4.weight"], second["actor.4.weight"])
    assert not torch.equal(second["actor.4.weight"], third["actor.4.weight"])


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize(("place", "key"), [("loss", "loss/kl"), ("reward", "kl")])
def test_the_reference_stays_where_the_policy_began(text, lora_rank, place, key, tmp_path):
    settings = [f"policy.lora_rank={lora_rank}", f"algorithm.kl_in={place}", "algorithm.kl_coef=0.1", "optim.lr=1e-2"]
    lines = train(tmp_path, text, "run.eval_every=0", *settings)
    assert lines[0][key] < 1e-8 and lines[1][key] > 1e-3
    assert all(("lora_" in name) == bool(lora_rank) for name in weights(tmp_path, 2))


def test_resampling_fills_the_batch_with_groups_that_differ(text, tmp_path, monkeypatch):
    (tmp_path / "some.py").write_text(
        "def r(solution_str, ground_truth): return len(set(solution_str)) * (int(ground_truth) % 2)"
    )
    seen, update = [], TorchTrainer.train_step
    monkeypatch.setattr(
        TorchTrainer, "train_step", lambda self, batch, step: seen.append(batch) or update(self, batch, step)
    )
    lines = train(tmp_path / "run", text, "algorithm=dapo", f"reward.function={tmp_path}/some.py:r", "run.eval_every=0")
    assert all((batch.episodes.total_reward.view(2, 4).std(1) > 0).all() for batch in seen)
    assert len(seen) == 2 and sum(line["episodes"] for line in lines) > 16


def test_resampling_is_bounded_and_says_when_it_gives_up(text, tmp_path, caplog):
    settings = ["algorithm.resample_rounds=2", "reward.function=null", "run.steps=1", "run.eval_every=0"]
    (line,) = train(tmp_path, text, "algorithm=dapo", *settings)
    assert (line["episodes"], line["flat_groups"], line["grad_norm"]) == (3 * 8, 1, 0) and "logprob_gap" in line
    assert "resampling gave up" in caplog.text and "0 of 6 groups" in caplog.text and "taught nothing" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("horizon", ["null", "8"])
def test_shards_do_not_change_a_run(recipe, horizon, tmp_path):
    settings = ["algorithm=ppo", f"rollout.horizon={horizon}", "optim.minibatch_decisions=5", "optim.eps=1e-4"]
    settings.append("rollout.groups=4")
    one, three = (train(tmp_path / f"{shards}", recipe, f"env.shards={shards}", *settings) for shards in (1, 3))
    assert three == [pytest.approx(line, abs=1e-4) for line in one]


def test_buckets_are_bounded():
    tensors = {name: torch.zeros(size) for name, size in zip("abcde", (1, 2, 9, 2, 2), strict=True)}
    assert ["".join(bucket) for bucket in buckets(tensors.items(), limit_bytes=12)] == ["ab", "c", "d", "e"]


def test_tensorboard_and_wandb_get_the_metrics(robot, tmp_path):
    lines = train(tmp_path, robot, "log.tensorboard=true", "log.wandb=true")
    points = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("reward")
    assert [(point.step, point.value) for point in points] == [(n, pytest.approx(lines[n]["reward"])) for n in (1, 2)]
    (record,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert repr(lines[2]["reward"]).encode() in record.read_bytes()


def test_the_core_names_no_workload():
    words = re.compile(
        r"embodied|reasoning|maniskill|robot|\bvla\b|\bmaths?\b(?!\.|$)|prompt|\bdata\.\w", re.IGNORECASE
    )
    found = [
        f"{path.name}: {line.strip()}"
        for path in (ROOT / "core").rglob("*.py")
        if path.name != "migrations.py"  # It lists the keys that stored runs have.
        for line in path.read_text().splitlines()
        if words.search(line) and "robot policies and language models" not in line
    ]
    assert not found
