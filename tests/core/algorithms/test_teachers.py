"""DAgger and on-policy distillation, and the teachers that they may have."""

import json
import re

import pytest
import torch
import transformers

from common import metrics, same, trace, train, weights, write_model
from jobs import close, run
from ranks import collect
from triga import UserError, cli
from triga.cluster.placement import Cluster, place
from triga.config import recipes

DAGGER = ["algorithm=dagger", "algorithm.updates_per_decision=1", "optim.minibatch_decisions=32", "optim.lr=1e-2"]
DAGGER += ["policy.learn_std=false", "eval.episodes=32", "run.steps=8", "run.eval_every=8"]


@pytest.mark.parametrize("processes", [0, 1])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_the_expert_labels_what_the_policy_saw_and_acts_in_its_share(robot, share, processes):
    settings = ["algorithm=dagger", f"algorithm.expert_share={share}", "env.chunk=1", f"env.processes={processes}"]
    _, batch = collect(recipes.load(str(robot), [*settings, "rollout.groups=8"]))
    states, labels = batch.inputs["state"], batch.inputs["chunk"][:, 0]
    assert torch.equal(labels, -2 * states)
    goes_on = torch.ones(len(states), dtype=torch.bool).index_fill(
        0, batch.offsets("episode", "decision")[1:] - 1, False
    )
    followed = (states.roll(-1, 0) - states - 0.3 * labels.clamp(-1, 1)).abs().amax(1) < 1e-6
    assert float(followed[goes_on].float().mean()) == pytest.approx(share, abs=0.15 if share == 0.5 else 0.02)


def test_the_experts_share_decays_to_its_floor(robot):
    decay = ["algorithm.expert_share=0.8", "algorithm.expert_decay=0.5", "algorithm.min_expert_share=0.15"]
    share_at = recipes.load(str(robot), ["algorithm=dagger", *decay]).collecting.expert_share
    assert [share_at(version) for version in range(4)] == [0.8, 0.4, 0.2, 0.15]


@pytest.fixture(scope="module")
def taught(robot, tmp_path_factory):
    folder = tmp_path_factory.mktemp("taught")
    lines = train(folder / "run", robot, *DAGGER)
    assert cli.main(["export", str(folder / "run"), "--to", str(folder / "export")]) == 0
    return folder, lines


def test_dagger_learns_from_all_the_labels_so_far_and_resumes_bit_for_bit(taught, robot, tmp_path):
    folder, lines = taught
    assert lines[0]["eval/success"] < 0.2 and lines[-1]["eval/success"] > 0.9
    assert lines[-1]["replay/decisions"] == sum(line.get("updates", 0) for line in lines) > 4 * lines[-1]["updates"]
    train(tmp_path, robot, *DAGGER, "run.steps=3", "run.eval_every=0")
    train(tmp_path, robot, *DAGGER)
    assert same(weights(tmp_path, 8), weights(folder / "run", 8))


def test_the_warm_ups_demonstrations_begin_daggers_data_set(robot, tmp_path):
    last = train(tmp_path, robot, *DAGGER, "warmup.episodes=30", "run.steps=1")[-1]
    assert last["replay/decisions"] >= last["updates"] + 30


@pytest.mark.parametrize(
    "settings", [DAGGER, ["algorithm=distill", "optim.lr=1e-2", "run.steps=30", "eval.episodes=32"]]
)
def test_a_policy_teaches_a_robot_of_another_size(taught, robot, settings, tmp_path):
    lines = train(
        tmp_path, robot, *settings, f"teacher.path={taught[0] / 'export'}", "policy.width=8", "env.num_envs=8"
    )
    assert lines[0]["eval/success"] < 0.2 and lines[-1]["eval/success"] > 0.8
    assert {span["name"] for span in trace(tmp_path)["teacher 0"]} & {"label", "score"}


def test_a_squashed_teacher_scores_actions_near_the_limits_as_they_are(robot, tmp_path):
    wide = ["policy.squash=true", "policy.log_std=1", "run.eval_every=0"]
    train(tmp_path / "first", robot, *wide, "run.steps=0", "run.eval_every=1")
    assert cli.main(["export", str(tmp_path / "first"), "--to", str(tmp_path / "export")]) == 0
    distilling = ["algorithm=distill", f"teacher.path={tmp_path / 'export'}", "run.steps=1"]
    assert abs(train(tmp_path / "same", robot, *wide, *distilling)[0]["teacher_kl"]) < 1e-4
    with pytest.raises(UserError, match=r"Give the student 'policy.squash=true'"):
        train(tmp_path / "other", robot, *distilling)


@pytest.mark.parametrize("family", ["pi0", "openvla_oft"])
def test_a_vla_takes_dagger_steps(vla, family, tmp_path):
    settings = ["algorithm=dagger", "optim.minibatch_decisions=2", "policy.statistics=unit", "replay.limit_gb=0.1"]
    lines = train(tmp_path, vla(family), *settings, "run.steps=2", "run.save_every=1")
    assert all(line["grad_norm"] > 0 for line in lines) and not same(weights(tmp_path, 1), weights(tmp_path, 2))


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("teacher"), "qwen2", sizes={"hidden_size": 48})


def test_the_teacher_scores_each_token_as_transformers_does(text, teacher):
    settings = [
        "algorithm=distill",
        f"teacher.path={teacher}",
        "teacher.microbatch_tokens=50",
        "rollout.temperature=0.7",
    ]
    _, batch = collect(recipes.load(str(text), settings))
    model, expected = transformers.AutoModelForCausalLM.from_pretrained(teacher), []
    for prompt, completion in zip(batch.inputs["prompt"].tuples(), batch.inputs["completion"].tuples(), strict=True):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1].detach()
        expected.append((logits / 0.7).log_softmax(1)[range(len(completion)), completion])
    torch.testing.assert_close(batch.tokens.teacher_logprob, torch.cat(expected), atol=1e-4, rtol=1e-4)
    own = batch.tokens.logprob.split(list(map(len, expected)))
    divergences = [float((mine - theirs).mean()) for mine, theirs in zip(own, expected, strict=True)]
    assert batch.episodes.measures["teacher_kl"].tolist() == pytest.approx(divergences, abs=1e-4)


def test_distillation_lowers_the_kl_to_the_teacher_also_on_held_out_prompts(text, teacher, tmp_path, capsys):
    settings = ["algorithm=distill", f"teacher.path={teacher}", "optim.lr=1e-2", "rollout.group_size=32"]
    settings += ["eval.temperature=1", "eval.samples=16", "run.steps=15", "run.eval_every=15", "run.save_every=0"]
    lines = train(tmp_path, text, *settings)
    assert lines[-1]["teacher_kl"] < 0.75 * lines[1]["teacher_kl"]
    assert lines[-1]["eval/teacher_kl"] < 0.75 * lines[0]["eval/teacher_kl"]
    assert "advice:" not in capsys.readouterr().err
    assert cli.main(["eval", str(tmp_path)]) == 0 and "teacher_kl" not in json.loads(capsys.readouterr().out)["means"]


def test_a_model_is_no_distance_from_itself(text, tiny_model, tmp_path):
    lines = train(
        tmp_path, text, "algorithm=distill", f"teacher.path={tiny_model}", "policy.lora_rank=2", "run.eval_every=0"
    )
    assert abs(lines[0]["teacher_kl"]) < 1e-5


@pytest.mark.long
def test_a_teacher_on_ray_sleeps_in_turn_and_gives_the_one_process_run(text, teacher, tmp_path):
    settings = [text, "algorithm=distill", f"teacher.path={teacher}", "algorithm.normalize=true", "optim.eps=1e-4"]
    expected = train(tmp_path / "one", *settings)
    apart = ["placement.trainer=cpu:2", "placement.teacher=cpu:1", "placement.take_turns=true"]
    assert "1 x teacher" in run(tmp_path / "ray", *settings, *apart)
    assert metrics(tmp_path / "ray") == close(expected) and expected[-1]["grad_norm"] > 0
    assert {"score", "sleep", "wake"} <= {span["name"] for span in trace(tmp_path / "ray")["teacher 0"]}


@pytest.mark.long
def test_a_teacher_pauses_with_the_engines_under_lag(text, teacher, tmp_path):
    settings = [text, "algorithm=distill", f"teacher.path={teacher}", "placement.take_turns=true", "run.max_lag=2"]
    run(tmp_path, *settings, "run.steps=6", "run.eval_every=0")
    assert all(line["teacher_kl"] > 0 < line["grad_norm"] for line in metrics(tmp_path))


def test_the_teacher_has_a_placement_and_is_planned(text, teacher, capsys):
    settings = ["algorithm=distill", f"teacher.path={teacher}", "cluster.nodes=1", "cluster.gpus_per_node=4"]
    beside = place(recipes.load(str(text), [*settings, "rollout.groups=4"]), Cluster(1, 4))
    assert [placed.gpus for placed in beside.by_role["teacher"]] == [(0,), (1,), (2,), (3,)]
    assert "teacher" in beside.sleepers and all(shard.teacher == shard.engine for shard in beside.env_shards)

    apart = [*settings, "placement.trainer=0", "placement.engine=1", "placement.teacher=2-3"]
    plan = place(recipes.load(str(text), apart), Cluster(1, 4))
    assert not plan.sleepers and [shard.teacher for shard in plan.env_shards] == [0, 1]
    assert cli.main(["plan", str(text), *apart]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^teacher +0-1 +0 +2 3 +2$", printed, re.MULTILINE) and re.search(
        r"^teacher +0\.6 ", printed, re.MULTILINE
    )


def test_a_teacher_with_too_short_a_context_or_a_bad_setting_is_refused(text, tmp_path):
    short = write_model(tmp_path / "short", sizes={"max_position_embeddings": 16})
    with pytest.raises(UserError, match="takes 16 tokens, and an episode may have"):
        train(tmp_path / "run", text, "algorithm=distill", f"teacher.path={short}")
    with pytest.raises(UserError, match=r"teacher.policy.lora_rank=-1 must be at least 0"):
        train(tmp_path / "run", text, "algorithm=distill", f"teacher.path={short}", "teacher.policy.lora_rank=-1")


def test_a_teacher_with_another_tokenizer_is_refused(text, tmp_path):
    other = write_model(tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match=r"must share the student's tokenizer, but its token \d+ is 'b'"):
        train(tmp_path / "run", text, "algorithm=distill", f"teacher.path={other}")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm=distill", "algorithm=distill needs a teacher"),
        ("teacher.path={taught}/export", "teacher.path is for algorithm=distill or dagger"),
        ("algorithm=dagger teacher.path={taught}/run", "Make an export of it"),
        ("algorithm=dagger teacher.path={taught}/none", "there is no such folder"),
        ("algorithm=dagger teacher.path={taught}/export env.chunk=3", "the teacher: the weights do not fit"),
        ("algorithm=dagger teacher.path={taught}/export teacher.policy.widht=3", "widht is not a key"),
        ("algorithm=dagger env=gymnasium env.id=Pendulum-v1", "has no expert to give them. Set teacher.path"),
    ],
)
def test_a_mistake_gets_one_message(taught, robot, settings, message, tmp_path, capsys):
    assert cli.main(["train", str(robot), *settings.format(taught=taught[0]).split(), f"run.dir={tmp_path}"]) == 2
    assert message in capsys.readouterr().err
