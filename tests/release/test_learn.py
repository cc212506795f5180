"""The small recipes, trained in full: bash tests/run.sh learn"""

import json
import re
import subprocess
import sys

import imageio_ffmpeg
import pytest

from common import ROOT, metrics, triga

pytestmark = pytest.mark.learn


def run(folder, *command, advice=None):
    """Held-out success before and after. The run may get no advice, as it goes or at its end, but `advice`."""
    result = subprocess.run([*command, f"run.dir={folder}"], cwd=ROOT, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 0, result.stderr
    given = re.findall(r"^advice: (.*)", result.stderr, re.MULTILINE)
    assert all(re.match(advice or "$", text) for text in given), given
    lines = metrics(folder)
    return lines[0]["eval/success"], lines[-1]["eval/success"]


def evaluate(folder, *overrides):
    return json.loads(triga("eval", folder, "eval.record=0", *overrides, check=True).stdout)["success"]


@pytest.fixture(scope="module")
def vla(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vla")
    return folder, *run(folder, "bash", "examples/quickstart.sh")


def test_ppo_takes_the_small_vla_beyond_its_demonstrations(vla):
    folder, before, after = vla
    assert before <= 0.65 and after >= 0.95
    first, last = (json.loads((folder / f"eval/step_{n}.json").read_text()) for n in (0, metrics(folder)[-1]["step"]))
    assert [e["seed"] for e in first["episodes"]] == [e["seed"] for e in last["episodes"]] == list(range(100))
    videos = list(folder.glob("episodes/*/*.mp4"))
    assert len(videos) >= 2 and all(imageio_ffmpeg.count_frames_and_secs(video)[0] > 12 for video in videos)


@pytest.mark.parametrize("control", ["env.blank_images=true", "env.kwargs.wrong_instruction=true"])
def test_the_small_vla_needs_its_image_and_its_instruction(vla, control):
    assert evaluate(vla[0], control) <= 1 / 3


def test_one_small_vla_opens_and_closes_a_drawer_and_a_window_and_ppo_makes_it_quicker(tmp_path):
    _, after = run(tmp_path, sys.executable, "-m", "triga", "train", "metaworld_ppo_smallvla")
    first, *_, last = metrics(tmp_path)
    assert after >= 0.85 and last["eval/return"] > first["eval/return"] + 2
    assert evaluate(tmp_path, "env.blank_images=true") < 0.5
    assert evaluate(tmp_path, f"env.instructions={ROOT}/examples/embodied/metaworld_swapped_instructions.json") < 0.5


def test_the_cnn_opens_a_drawer_that_only_its_camera_shows(tmp_path):
    before, after = run(tmp_path, sys.executable, "-m", "triga", "train", "metaworld_dagger_cnn")
    assert before < 0.1 and after >= 0.8 and evaluate(tmp_path, "env.blank_images=true") < 0.5


def test_without_rewards_there_is_no_gain(tmp_path):
    before, after = run(
        tmp_path,
        "bash",
        "examples/quickstart.sh",
        "env.kwargs.reward_mode=none",
        "eval.record=0",
        advice="No episode has earned",
    )
    assert "No episode has earned" in (tmp_path / "report.html").read_text()
    assert 0 < before <= 0.65 and after <= before


def test_grpo_teaches_smollm_the_minimum_and_not_only_the_format(tmp_path):
    before, after = run(tmp_path, sys.executable, "examples/reasoning/train.py", "eval.record=200")
    assert before < 0.5 and after >= 0.85

    def accuracy_when_well_formed(step):
        transcripts = [json.loads(path.read_text()) for path in (tmp_path / f"episodes/step_{step}").iterdir()]
        named = [t["correct"] for t in transcripts if t["answer"] in t["task"][len("min(") : -1].split(", ")]
        return sum(named) / len(named)

    assert accuracy_when_well_formed(metrics(tmp_path)[-1]["step"]) > accuracy_when_well_formed(0) + 0.2


def test_grpo_teaches_smollm_to_read_the_word_games_replies(tmp_path):
    command = [sys.executable, "-m", "triga", "train", "examples/reasoning/word_game.yaml"]
    before, after = run(tmp_path, *command, advice=r"\d+% of recent answers are cut off")
    assert after >= before + 0.3 and metrics(tmp_path)[-1]["eval/blank/success"] <= 0.05


@pytest.mark.parametrize("harness", ["play", "play_with_short_memory"])
def test_a_harness_teaches_smollm_the_word_game(harness, tmp_path):
    command = [sys.executable, "-m", "triga", "train", "examples/reasoning/word_game.yaml", "env=agent"]
    command += [f"env.id=examples/reasoning/word_game_agent.py:{harness}"]
    before, after = run(tmp_path, *command, advice=r"\d+% of recent answers are cut off")
    assert before < 0.1 and after > 0.9
    assert max(line["logprob_gap"] for line in metrics(tmp_path)[1:]) < 1e-4


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_grpo_teaches_the_minimum_in_float16(seed, tmp_path):
    command = [sys.executable, "tests/cpu/half_products.py", "train", "arithmetic_grpo_smollm"]
    before, after = run(tmp_path, *command, "trainer.precision=float16", f"run.seed={seed}")
    assert before < 0.5 and after >= 0.92


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_grpo_teaches_the_minimum_in_bfloat16(seed, tmp_path):
    command = [sys.executable, "-m", "triga", "train", "arithmetic_grpo_smollm"]
    run(tmp_path, *command, "trainer.precision=bfloat16", f"run.seed={seed}")
    scores = {line["step"]: line.get("eval/success") for line in metrics(tmp_path)}
    assert scores[50] >= 0.8
    assert scores[75] >= 0.93


def test_ppo_pushes_the_cube(tmp_path):
    before, after = run(tmp_path, sys.executable, "-m", "triga", "train", "maniskill_ppo_mlp")
    assert before < 0.1 and after >= 0.9


@pytest.mark.parametrize("recipe", ["metaworld_ppo_mlp", "gymnasium_ppo_mlp"])
def test_ppo_reaches_the_goal_and_balances_the_pole(recipe, tmp_path):
    before, after = run(tmp_path, sys.executable, "-m", "triga", "train", recipe)
    assert before < 0.1 and after >= 0.9


@pytest.mark.parametrize("take_turns", [False, True])
@pytest.mark.parametrize(("recipe", "success"), [("arithmetic_grpo_smollm", 0.85), ("maniskill_ppo_mlp", 0.9)])
def test_lag_4_and_partial_rollouts_reach_what_lag_0_does(recipe, success, take_turns, tmp_path):
    """Partial rollouts are of whole episodes, so PushCube collects about as many steps without its horizon."""
    whole = ["rollout.horizon=null", "rollout.groups=50"] if take_turns and "maniskill" in recipe else []
    settings = ["run.max_lag=4", f"placement.take_turns={take_turns}", *whole]
    before, after = run(
        tmp_path, sys.executable, "-m", "triga", "train", recipe, *settings, advice=r"The \w+ is idle|The gap"
    )
    assert before < 0.5 and after >= success and any(line.get("lag") for line in metrics(tmp_path))


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize(("recipe", "success"), [("arithmetic_grpo_smollm", 0.85), ("maniskill_ppo_mlp", 0.9)])
def test_two_ranks_on_ray_reach_what_one_process_does(recipe, success, lag, tmp_path):
    apart = ["placement.trainer=cpu:2", f"run.max_lag={lag}"]
    before, after = run(
        tmp_path, sys.executable, "-m", "triga", "train", recipe, *apart, advice=r"The \w+ is idle|The gap"
    )
    assert before < 0.5 and after >= success and metrics(tmp_path)[-1]["lag"] == lag


def test_sac_swings_the_pendulum_up(tmp_path):
    run(tmp_path, sys.executable, "-m", "triga", "train", "gymnasium_sac_mlp")
    assert metrics(tmp_path)[0]["eval/return"] < -1000 and metrics(tmp_path)[-1]["eval/return"] > -200


@pytest.mark.parametrize("recipe", ["metaworld_sac_mlp", "metaworld_dagger_mlp"])
def test_sac_and_dagger_solve_their_tasks(recipe, tmp_path):
    before, after = run(tmp_path, sys.executable, "-m", "triga", "train", recipe)
    assert before < 0.1 and after >= 0.9


def test_ppo_lifts_the_small_vla_on_libero(tmp_path):
    command = [sys.executable, "-m", "triga", "train", "libero_ppo_smallvla", "policy.compile=true"]
    before, after = run(tmp_path, *command, advice="Success is flat, but")
    assert before <= 0.55
    assert after >= 0.85


@pytest.mark.parametrize("recipe", ["metaworld_ppo_flow", "metaworld_grpo_tokens"])
def test_rl_lifts_a_weak_flow_and_weak_tokens_on_a_contact_task(recipe, tmp_path):
    before, after = run(tmp_path, sys.executable, "-m", "triga", "train", recipe)
    assert before <= 0.6 and after >= 0.85
