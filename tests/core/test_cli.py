import json
import os
import re
import shlex
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from common import ON_POLICY, ROOT, metrics, train, triga, write_rows
from triga import UserError, cli
from triga.config import recipes

MATH = "math_grpo policy.path=a/model data.train=generated:min/train"


@pytest.mark.parametrize(
    ("command", "hints"),
    [
        ("trian", ["Did you mean train?"]),
        ("train", ["RECIPE"]),
        ("train maniskill_pop_mlp", ["Did you mean maniskill_ppo_mlp?"]),
        ("train mine.yaml", ["no recipe file mine.yaml"]),
        ("train maniskill_ppo_mlp optim.lrr=1", ["Did you mean optim.lr?"]),
        ("train maniskill_ppo_mlp optim.learning_rate=1", ["optim.lr"]),
        ("train maniskill_ppo_mlp +optim.lrr=1", ["Did you mean optim.lr?"]),
        ("train maniskill_ppo_mlp ++seed=1", ["Did you mean run.seed?"]),
        ("train maniskill_ppo_mlp run.steps", ["key=value"]),
        ("train maniskill_ppo_mlp run.steps=many", ["run.steps=many", "Integer"]),
        ("train maniskill_ppo_mlp run.steps=-1 optim.lr=nan", ["run.steps=-1 must be at least 0", "optim.lr=nan"]),
        ("train maniskill_ppo_mlp run.steps=1,2", ["Add -m"]),
        ("train maniskill_ppo_mlp run=3", ["run is a section"]),
        ("train maniskill_ppo_mlp algorithm=gpro", ["Did you mean grpo?"]),
        ("train maniskill_ppo_mlp algorithm.name=grpo", ["Choose with algorithm=grpo"]),
        ("train maniskill_ppo_mlp algorithm.ratio=tokens", ["Did you mean token?"]),
        ("train maniskill_ppo_mlp algorithm.ratio=decision", ["Set algorithm.credit=decision"]),
        ("train maniskill_ppo_mlp algorithm=grpo", ["rollout.group_size=1", "rollout.horizon=null"]),
        ("train maniskill_ppo_mlp policy=causal_lm policy.path=a/b", ["needs env=problems"]),
        ("train maniskill_ppo_mlp run.dir=/dev/null/run", ["run.dir=/dev/null/run"]),
        ("train maniskill_ppo_smallvla env.pixels=false", ["needs a camera"]),
        ("train arithmetic_grpo_smollm rollout.group_size=1", ["rollout.group_size=1"]),
        ("train arithmetic_grpo_smollm rollout.group_size=1 smoke=true", ["rollout.group_size=1"]),
        ("train math_grpo", ["data.train is not set", "policy.path is not set"]),
        (f"train {MATH} policy.path=./nowhere", ["no such folder"]),
        (f"train {MATH} data.train={ROOT}/examples/reasoning/problem.jsonl", ["Did you mean", "problems.jsonl?"]),
        (f"train {MATH} data.eval={ROOT}/docs", ["holds no test.jsonl"]),
        (f"train {MATH} reward.function=mine.py", ["FILE.py:NAME"]),
        (f"train {MATH} reward.function=mine.py:f", ["no file mine.py"]),
        ("eval maniskill_ppo_smallvla env=libero eval.protocol=openpy", ["Did you mean openpi?"]),
        ("eval maniskill_ppo_mlp eval.protocol=openpi", ["not a protocol of env=maniskill"]),
        ("train gymnasium_ppo_mlp env.early_end=never", ["env.early_end=terminate"]),
        ("doctor libro", ["Did you mean libero?"]),
        ("train maniskill_ppo_mlp placement=colocated", ["Did you mean collocated?"]),
        ("train maniskill_ppo_mlp placement.engine=900-903", ["placement.engine=900-903 asks for GPU 903"]),
        ("train maniskill_ppo_mlp placement.env=gpu", ["is not a place", "cpu:2"]),
        ("train maniskill_ppo_mlp cluster.nodes=2", ["this job has 1", "RAY_ADDRESS"]),
        ("train maniskill_ppo_mlp cluster.gpus_per_node=99", ["this machine has"]),
        ("plan maniskill_ppo_mlp cluster.gpus_per_node=1 placement=disaggregated", ["needs at least 2 GPUs"]),
        ("eval runs/nothing", ["no run folder"]),
        ("train maniskill_ppo_mlp --smoke", ["key=value"]),
        ("eval .", ["not a run"]),
        ("grade nothing.jsonl", ["cannot be read"]),
    ],
)
def test_a_mistake_exits_2_with_one_message_and_leaves_nothing(command, hints, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("triga.runner.supervisor.train", None)  # nothing may start
    assert cli.main(shlex.split(command)) == 2
    out, err = capsys.readouterr()
    assert not out and err.startswith("error: ") and err.count("error:") == 1
    assert all(hint in err for hint in hints), err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("imitating", ["warmup.episodes=3", "algorithm=sft", "algorithm=dagger"])
def test_an_evaluation_needs_no_expert(imitating, tmp_path, capsys):
    settings = [imitating, "rollout.horizon=null", "eval.episodes=2", "eval.record=0", f"run.dir={tmp_path}"]
    assert cli.main(["eval", "gymnasium_ppo_mlp", *settings]) == 0
    assert json.loads(capsys.readouterr().out)["count"] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "hint"),
    [
        ("env.id=PushCub-v1", "Did you mean PushCube-v1?"),
        ("env.kwargs.control_mode=telepathy", "telepathy"),
        ("env.id=PutCarrotOnPlateInScene-v1", "download_asset PutCarrotOnPlateInScene-v1"),
        ("env.id=AnymalC-Reach-v1", "download_asset anymal_c"),
        ("warmup.episodes=3 env.num_envs=1", "has no expert"),
    ],
)
def test_a_mistake_that_only_the_simulator_can_see(overrides, hint, tmp_path, monkeypatch):
    monkeypatch.setenv("MS_ASSET_DIR", str(tmp_path / "no_assets"))
    result = triga("train", "maniskill_ppo_mlp", "env.processes=1", *overrides.split(), cwd=tmp_path)
    assert result.returncode == 2 and hint in result.stderr and len(result.stderr.splitlines()) == 1, result.stderr
    assert not (tmp_path / "runs").exists()


def test_a_mistake_is_found_without_importing_torch():
    code = "import sys; from triga import cli; print(cli.main(['train', 'math_grpo', 'x=1']), 'torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "2 False\n"


@pytest.mark.parametrize(
    ("contents", "hint"),
    [
        ("optim: {lr: 1}", "must say what it builds on"),
        ("defaults: [maniskill_ppo_mpl]", "Did you mean maniskill_ppo_mlp?"),
        ("defaults: [mine]", "builds on mine"),
        ("defaults: [maniskill_ppo_mlp]\noptim: {lrr: 1}", "optim.lrr is not a key. Did you mean lr?"),
        ("defaults: [maniskill_ppo_mlp]\nrun: {steps: lots}", "run.steps"),
        ("defaults: [maniskill_ppo_mlp]\nrun: {steps: '${nope}'}", "nope"),
        ("defaults: [maniskill_ppo_mlp]\nalgorithm: {name: dapo}", "algorithm=ppo is what is chosen"),
        ("defaults: [maniskill_ppo_mlp, 3]", "3 in `defaults`"),
        ("defaults: [maniskill_ppo_mlp]\nalgorithm: dapo", "`override algorithm: dapo`"),
        ("defaults: [maniskill_ppo_mlp]\noptim.lr: 1", "`optim: {lr: ...}`"),
        ("defaults: [base]", "algorithm is not set"),
        ("defaults: [\n", "not valid YAML"),
    ],
)
def test_a_mistake_in_a_recipe_file(contents, hint, tmp_path):
    (tmp_path / "mine.yaml").write_text(contents)
    with pytest.raises(UserError, match=re.escape(hint)):
        recipes.load(str(tmp_path / "mine.yaml"))


def test_a_recipe_file_builds_on_shipped_ones_and_on_its_neighbours(tmp_path):
    (tmp_path / "team.yaml").write_text("defaults: [maniskill_ppo_mlp]\noptim: {lr: 0.5, epochs: 3}")
    (tmp_path / "mine.yaml").write_text(
        "defaults: [team, override algorithm: sft]\noptim: {lr: 0.25}\nrollout: {horizon: null}"
    )
    config = recipes.load(str(tmp_path / "mine.yaml"), ["env.kwargs.reward_mode=sparse", "run.dir=my runs/(é)=1"])
    assert (config.optim.lr, config.optim.epochs, config.algorithm.name) == (0.25, 3, "sft")
    assert config.env.kwargs == {"control_mode": "pd_joint_delta_pos", "reward_mode": "sparse"}
    assert config.run.dir == "my runs/(é)=1"
    assert recipes.load("maniskill_ppo_mlp", ["run.dir=2026_01"]).run.dir == "2026_01"


keys = st.sampled_from(
    ["run", "run.dir", "optim.lr", "env", "env.kwargs", "env.kwargs.a", "smoke", "~run.steps", "a.b"]
)


@pytest.mark.slow
@settings(max_examples=60)
@given(keys | st.text("ab.@+~/", max_size=4), st.text("ab1.,-=[]{}$:'\\ ?", max_size=6))
def test_any_override_gives_a_config_or_a_message(key, value):
    try:
        assert recipes.load("maniskill_ppo_mlp", [f"{key}={value}"]).policy.name == "mlp"
    except UserError as error:
        assert str(error)


def required_by(name):
    """The settings that a shipped recipe leaves to its user."""
    if name == "text_grpo":
        return ["policy.path=owner/model", f"env.id={ROOT}/examples/reasoning/word_game.py:WordGame"]
    asked = {
        "Set policy.path": "policy.path=owner/model",
        "Set env.id.": "env.id=owner/data",
        "Set replay.demonstrations.": "replay.demonstrations=owner/data",
        "Set run.init_from.": "run.init_from=flow",
    }
    required = [setting for words, setting in asked.items() if words in recipes.shipped()[name].summary]
    return [*MATH.split()[1:], *required] if name == "math_grpo" else required


@pytest.mark.parametrize("name", recipes.shipped())
def test_every_shipped_recipe_composes_with_no_idle_key(name, capsys):
    assert not list(recipes.load(name, required_by(name)).unused_keys())
    assert not list(recipes.load(name, [*required_by(name), "smoke=true"]).unused_keys())
    assert cli.main(["recipes"]) == 0
    assert re.search(rf"^{name} +\w.+ Needs \w", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.long
def test_a_small_recipe_takes_any_policy_gradient():
    small = [name for name, recipe in recipes.shipped().items() if recipe.needs.startswith(("2 CPU", "a GPU"))]
    for name in small:
        config = recipes.load(name, required := required_by(name))
        needs_data = "env.id=owner/data" in required or config.teacher.path or config.replay.demonstrations
        if not (needs_data or config.env.calls_policy):
            for algorithm in ON_POLICY:
                settings = [*required, f"algorithm={algorithm}", "rollout.group_size=2", "rollout.horizon=null"]
                assert recipes.load(name, settings).algorithm.name == algorithm
    assert len(small) > 10


@pytest.mark.parametrize("more", [[], ["~env.wrist_camera"]])
def test_a_recipe_takes_another_simulator_and_leaves_the_first_ones_keys_behind(more):
    env = recipes.load("libero_ppo_openvla_oft", ["env=metaworld", "env.id=reach", "env.pixels=true", *more]).env
    assert (env.name, env.id, env.chunk) == ("metaworld", "reach", 8)
    with pytest.raises(UserError, match=r"env\.wrist_camera is not a key\. It belongs to env=libero"):
        recipes.load("libero_ppo_openvla_oft", ["env=metaworld", "env.wrist_camera=true"])


@pytest.mark.slow
def test_commands_work_outside_a_utf_8_locale(text, tmp_path):
    env = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    recipe = tmp_path / "mine.yaml"
    recipe.write_text(text.read_text().replace('instruction: ""', "instruction: Trouve π"), encoding="utf-8")
    for command in (["recipes"], ["train", recipe, "run.dir=run"], ["report", "run"], ["export", "run", "--to", "out"]):
        result = triga(*command, env=env, cwd=tmp_path)
        assert result.returncode == 0 and "warning" not in result.stderr, result.stderr
    assert recipes.load(str(tmp_path / "run/config.yaml")).data.instruction == "Trouve π"


@pytest.mark.parametrize("names", [["données.csv", "b.csv"], ["数学 (1).csv", "a=b.csv"], ["it's.csv", "50%.csv"]])
def test_a_list_may_hold_any_names(names, text):
    assert recipes.build(str(text), [f"data.train=[{','.join(names)}]"]).data.train == names


@pytest.mark.parametrize("instruction", ["Use ${x}$", "${", "$\\boxed{}$, [or] {not}", "${\\frac{1}{2}}$ é"])
def test_latex_in_a_setting_stays_text(instruction, text, tmp_path, capsys):
    setting = f"data.instruction={instruction}"
    (tmp_path / "config.yaml").write_text(recipes.dump(recipes.load(str(text), [setting])))
    assert recipes.load(str(tmp_path / "config.yaml")).data.instruction == instruction
    assert cli.main(["data", str(text.parent), setting]) == 0, capsys.readouterr().err


def test_smoke_shrinks_sizes_only_and_yields_to_the_command_line(tmp_path):
    full = recipes.load("arithmetic_grpo_smollm", ["algorithm=dapo"])
    small = recipes.load("arithmetic_grpo_smollm", ["algorithm=dapo", "smoke=true", "rollout.groups=5"])
    assert (small.run.steps, small.rollout.groups, small.algorithm.resample_rounds) == (2, 5, 0)
    assert (small.rollout.max_new_tokens, small.optim, small.policy) == (2, full.optim, full.policy)
    (tmp_path / "config.yaml").write_text(recipes.dump(small))
    assert recipes.load(str(tmp_path / "config.yaml")) == small


def test_a_key_with_no_effect_is_reported(robot, tmp_path, capsys):
    settings = ["algorithm=grpo", "algorithm.gae_lambda=0.5", "algorithm.mask_cut_off=true"]
    assert cli.main(["train", str(robot), f"run.dir={tmp_path}", *settings]) == 0
    said = capsys.readouterr().err
    assert "warning: algorithm.gae_lambda=0.5 has no effect under algorithm=grpo" in said
    assert "warning: algorithm.mask_cut_off=true has no effect under env=" in said.lower()


@pytest.mark.slow
def test_a_sweep_gives_each_run_a_folder(robot, tmp_path):
    assert cli.main(["train", "-m", str(robot), f"run.dir={tmp_path}", "run.seed=range(2)", "algorithm=ppo,rloo"]) == 0
    configs = [recipes.load(str(tmp_path / f"{number}/config.yaml")) for number in range(4)]
    assert [(c.run.seed, c.algorithm.name) for c in configs] == [(0, "ppo"), (0, "rloo"), (1, "ppo"), (1, "rloo")]
    assert metrics(tmp_path / "3")[-1]["step"] == 2


@pytest.mark.slow
def test_eval_repeats_the_runs_own_evaluations_and_overwrites_none(recipe, tmp_path, capsys):
    train(tmp_path / "run", recipe, "optim.lr=0.05")
    files = {step: (tmp_path / f"run/eval/step_{step}.json").read_text() for step in (0, 2)}

    def episodes(*arguments):
        assert cli.main(["eval", *map(str, arguments)]) == 0
        return json.loads((tmp_path / json.loads(capsys.readouterr().out)["file"]).read_text())["episodes"]

    trained = episodes(tmp_path / "run")
    assert trained == json.loads(files[2])["episodes"] != json.loads(files[0])["episodes"]
    assert episodes(recipe, f"run.dir={tmp_path / 'untrained'}") == json.loads(files[0])["episodes"]
    assert len(episodes(tmp_path / "run", "eval.episodes=3")) == 3
    assert (tmp_path / "run/eval/step_2.json").read_text() == files[2]


def test_grade_prints_a_verdict_for_each_row_in_order(tmp_path, capsys):
    rows = [
        {"completion": "\\boxed{4}", "gold": 4},
        {"completion": "", "gold": "4"},
        {"completion": "#### 5", "gold": "4"},
    ]
    assert cli.main(["grade", str(write_rows(tmp_path / "rows.jsonl", rows))]) == 0
    assert [json.loads(line)["correct"] for line in capsys.readouterr().out.splitlines()] == [True, False, False]
    assert cli.main(["grade", str(write_rows(tmp_path / "rows.jsonl", [*rows, {"gold": 1}]))]) == 2
    out, err = capsys.readouterr()
    assert not out and 'rows.jsonl:4 has no text under "completion"' in err


def test_a_backslash_that_json_would_swallow_is_restored(tmp_path, capsys):
    (tmp_path / "rows.jsonl").write_text(
        '{"completion": "\\\\boxed{1}", "gold": 1}\n{"completion": "\\boxed{1}", "gold": 1}'
    )
    assert cli.main(["grade", str(tmp_path / "rows.jsonl")]) == 0
    assert capsys.readouterr().out.count('"correct": true') == 2


def test_a_number_that_replaces_a_constructors_argument_stays_a_number(tmp_path):
    (tmp_path / "own.yaml").write_text("defaults: [gymnasium_ppo_mlp, _self_]\nenv: {kwargs: {tolerance: 0.1}}")
    assert recipes.load(str(tmp_path / "own.yaml"), ["env.kwargs.tolerance=0.03"]).env.kwargs == {"tolerance": 0.03}
    assert recipes.load(str(tmp_path / "own.yaml"), ["env.kwargs={side:3}"]).env.kwargs == {"tolerance": 0.1, "side": 3}
