"""`triga from-rlinf`, and the recipes that follow RLinf. benchmarks/rlinf_parity.py runs RLinf's own code."""

import json
import re
from pathlib import Path

import pytest

from common import ROOT, train
from triga import UserError, cli, converting
from triga.config import recipes
from triga.config.overrides import flatten
from triga_embodied.rlinf import keys
from triga_embodied.rlinf.recipe import convert
from triga_embodied.rlinf.settings import Settings

FILES = {
    "job": """
        defaults: [env/goal@env.train, env/goal@env.eval, model/flow@actor.model, _self_]
        hydra: {searchpath: ["file://${oc.env:EMBODIED_PATH}/config"]}
        cluster: {num_nodes: 1, component_placement: {"actor,env,rollout": all}}
        runner: {task_type: embodied, max_epochs: 30, max_steps: -1, save_interval: 5, val_check_interval: -1}
        algorithm:
          {adv_type: gae, loss_type: actor_critic, reward_type: chunk_level, logprob_type: chunk_level, update_epoch: 3,
           gamma: 0.9, group_size: 1, kl_beta: 0.0, clip_ratio_c: 3.0, value_clip: 0.2, huber_delta: 10.0}
        env:
          train: {total_num_envs: 16, rollout_epoch: 4, group_size: "${algorithm.group_size}"}
          eval: {total_num_envs: 20}
        rollout: {model: {model_path: "${actor.model.model_path}"}}
        actor: {global_batch_size: 512, micro_batch_size: 8, optim: {lr: 3.0e-6, value_lr: 1.0e-4}}
    """,
    "env/goal": """
        {env_type: libero, task_suite_name: libero_goal, auto_reset: false, max_episode_steps: 320, reward_coef: 1.0,
         max_steps_per_rollout_epoch: "${.max_episode_steps}", reset_gripper_open: true}
    """,
    "model/flow": """
        model_type: openpi
        model_path: /path/to/model/RLinf-Pi05-LIBERO-SFT
        num_action_chunks: 5
        action_dim: 7
        openpi: {config_name: pi05_libero, num_steps: 3, train_expert_only: true, value_after_vlm: true}
    """,
}
GRPO = ["algorithm.adv_type=grpo", "algorithm.loss_type=actor", "algorithm.group_size=8"]


@pytest.fixture
def job(tmp_path):
    for name, text in FILES.items():
        (file := tmp_path / f"config/{name}.yaml").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(re.sub(r"(?m)^ {8}", "", text))
    return str(tmp_path / "config/job.yaml")


def converted(job, *overrides):
    Path(recipe := f"{job}.converted.yaml").write_text(convert(job, overrides).text)
    return recipes.load(recipe)


def test_a_config_is_composed_and_converted(job):
    config = converted(job)
    assert (config.policy.name, config.policy.path) == ("pi05", "RLinf/RLinf-Pi05-LIBERO-SFT")
    assert (config.env.id, config.env.train_max_steps, config.env.starts) == ("libero_goal", 320, "benchmark")
    assert (config.rollout.groups, config.run.steps, config.run.eval_every, config.eval.episodes) == (64, 30, 0, 20)
    assert (config.algorithm.aggregation, config.algorithm.dual_clip) == ("episode_mean", None)
    assert (config.optim.epochs, config.updates_per_epoch) == (3, 64 * 64 // 512)
    assert not list(config.unused_keys())


def test_no_key_is_lost_in_silence(job):
    """Each is named in a comment, or else changes the recipe or is refused once its value changes."""
    text = convert(job, []).text
    for key, value in Settings(Path(job), []).given.items():
        if key not in text and "," not in key and value != -1:
            other = not value if isinstance(value, bool) else f"{value}_x" if isinstance(value, str) else value * 2
            try:
                assert convert(job, [f"{key}={other}"]).text != text, key
            except UserError as error:
                assert key in str(error) or str(other) in str(error) or "max_steps_per" in str(error), key


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (GRPO, {"algorithm.name": "grpo", "rollout.groups": 8, "rollout.group_size": 8, "optim.value_lr": None}),
        (
            [
                *GRPO,
                "+algorithm.filter_rewards=true",
                "env.train.reward_coef=5",
                "+algorithm.rewards_lower_bound=0.5",
                "+algorithm.rewards_upper_bound=2.5",
            ],
            {"algorithm.min_group_return": None, "algorithm.max_group_return": 0.5},
        ),
        (
            ["env.train.auto_reset=true", "+algorithm.bootstrap_type=always"],
            {"rollout.horizon": 1280, "env.early_end": "truncate", "algorithm.aggregation": "mean"},
        ),
        (
            [
                "algorithm.loss_type=decoupled_actor_critic",
                "+algorithm.staleness_threshold=2",
                "+algorithm.behave_weight_threshold=5",
            ],
            {"run.max_lag": 2, "algorithm.importance_cap": 5, "algorithm.dual_clip": 3},
        ),
        (
            ["~cluster.component_placement", "+cluster.component_placement={actor:4-7,rollout:0-1,env:'2-3:0-7'}"],
            {"placement.trainer": "4-7", "placement.engine": "0-1", "placement.env": "2-3:8"},
        ),
        (["+actor.optim.critic_warmup_steps=48"], {"optim.critic_only_steps": 2}),
        (["env.eval.task_suite_name=libero_10"], {"eval.sets.rlinf.env.id": "libero_10"}),
        (["runner.max_steps=7", "+runner.ckpt_path=w.pt"], {"run.steps": 7, "run.init_from": "w.pt"}),
    ],
)
def test_overrides_are_rlinfs_own(overrides, expected, job):
    settings = flatten(converted(job, *overrides).as_resolved())
    assert {key: settings[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("actor.model.model_type=gr00t", "lacks the model gr00t"),
        ("env.train.env_type=calvin", "lacks the simulator calvin"),
        ("algorithm.loss_type=embodied_nft", "lacks RLinf's algorithm embodied_nft"),
        ("+algorithm.new_trick=0.3", "nothing for them: algorithm.new_trick=0.3"),
        ("+reward.use_reward_model=true", "a reward model"),
        ("env.train.reward_coef=5", "Success pays 1"),
        ("rollout.model.model_path=/other", "acts with the trainer's model"),
        ("actor.optim.lr=fast", "must be a number"),
        ("actor.optim.lr=-1", "Add actor.optim.lr=VALUE"),
        ("runner.max_epochs=-1", "must be a whole number"),
        ("cluster.num_nodes=0", "must be a whole number"),
        ("+runner.logger.logger_backends=5", "must be a list"),
        ("actor.model.model_type=[a]", "lacks the model"),
        ("actor.optim.rate=1", "Hydra cannot compose"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(override, message, job):
    with pytest.raises(UserError, match=message):
        convert(job, [override])


def test_the_earlier_place_of_the_sampling_settings_is_read(job):
    model = ["~actor.model.openpi", "actor.model.model_type=openvla_oft", "env.train.reset_gripper_open=false"]
    model += ["env.eval.reset_gripper_open=false", "+algorithm.sampling_params={temperature:1.6,top_k:50}"]
    config = converted(job, *model)
    assert (config.rollout.temperature, config.eval_temperature, config.policy.top_k) == (1.6, 1.6, 50)


def test_a_suite_with_no_published_checkpoint_asks_for_one():
    with pytest.raises(UserError, match=r"no checkpoint for env.id=libero_130. Set policy\.path"):
        recipes.build("libero_ppo_groot", ["env.id=libero_130"])


def test_a_variable_stays_a_reference(job, monkeypatch):
    monkeypatch.setenv("MODELS", "owner/a-private-name")
    assert "a-private-name" not in convert(job, ["actor.model.model_path=${oc.env:MODELS}"]).text


def test_train_points_to_the_converter_and_to_our_keys(job, capsys):
    assert cli.main(["train", job]) == 2 and f"triga from-rlinf {job} > recipe.yaml" in capsys.readouterr().err
    assert cli.main(["train", "libero_ppo_pi0", "actor.optim.lr=1", "env.train.video_cfg.fps=3"]) == 2
    assert re.search("RLinf's name for optim.lr.*\n.*triga from-rlinf", capsys.readouterr().err)


def test_the_manual_maps_each_key_to_one_that_exists():
    manual, settings = ((ROOT / f"docs/{page}.md").read_text() for page in ("reference/rlinf", "reference/settings"))
    for theirs, ours in keys.RLINF.keys.items():
        assert f"| `{theirs}` | `{ours}` |" in manual
        assert "." not in ours or f"`{ours}`" in settings or f"`{ours.partition('.')[2]}`" in settings


def test_with_fixed_updates_short_episodes_make_as_many_as_long_ones_would(tmp_path):
    """An untrained pole falls after about 20 of its 200 steps."""
    settings = ["env.id=CartPole-v1", "env.max_steps=200", "rollout.horizon=null", "rollout.groups=4", "optim.epochs=1"]
    settings += ["optim.minibatch_decisions=160", "run.steps=1", "run.eval_every=0", "env.num_envs=4"]
    for fixed, updates in {False: 1, True: 5}.items():
        (line,) = train(tmp_path / str(fixed), "gymnasium_ppo_mlp", *settings, f"optim.fixed_updates={fixed}")
        assert line["updates"] == updates


FIGURES = json.loads((ROOT / "tests/embodied/rlinf_figures.json").read_text())
"""The settings that RLinf's configs convert to, at its commit a3816b5."""
DIFFERENCES = {
    "*": {
        "algorithm.at_time_limit": "A time-out is a failure wherever success alone pays, and otherwise bootstraps.",
        "env.instructions_hint": "It only says where the instructions are.",
        "env.shards": "It only changes the speed.",
    },
    "libero_*": {"env.starts": "Training draws its own starts, so that the evaluation is held out."},
    "maniskill_*": {
        "env.id|env.kwargs*": "RLinf's task is not part of ManiSkill.",
        "env.early_end": "A success is not bootstrapped.",
    },
    "libero_90_*|libero_130_*": {"policy.path": "These checkpoints need their adapter, which they leave unmerged."},
    "behavior_*": {"env.max_steps": "An evaluation has the challenge's own time limit."},
    "*_pi05": {"policy.value_from": "The critic's mean leaves the padding out."},
    "*_gr00t_n1d7": {"policy.tokenizer": "The checkpoint names it."},
    "*_dsrl_*": {
        "env.id|env.step_penalty|eval.protocol|env.max_steps": "It trains on the whole suite, from success alone.",
        "algorithm.initial_alpha|algorithm.target_critics|algorithm.updates_per_decision": "As metaworld_dsrl_flow.",
        "optim.beta2|optim.max_grad_norm|optim.minibatch_decisions": "As metaworld_dsrl_flow.",
    },
}


def in_effect(config):
    settings = flatten(
        {name: config.as_resolved()[name] for name in ("policy", "env", "algorithm", "optim", "rollout")}
    )
    settings["env.max_steps"] = config.env.max_steps or config.env_settings.get("max_steps")
    settings["env.train_max_steps"] = config.env.train_max_steps or settings["env.max_steps"]
    settings["policy.statistics_key"] = str(settings["policy.statistics_key"]).removesuffix("_no_noops")
    return settings | {"eval.temperature": config.eval_temperature, "eval.protocol": config.eval.protocol}


@pytest.mark.parametrize("name", FIGURES)
def test_a_shipped_recipe_has_rlinfs_settings_for_each_suite(name, tmp_path):
    figures = FIGURES[name]
    (tmp_path / "theirs.yaml").write_text(converting.write("base", figures, [], []).text)
    suite = [f"env.id={figures['env.id'].partition('/')[0]}"] * (figures["env"] == "libero")
    shipped = recipes.build(f"{figures['env']}_{figures['algorithm']}_{figures['policy']}", suite)
    theirs, ours = in_effect(recipes.build(str(tmp_path / "theirs.yaml"))), in_effect(shipped)
    stated = "|".join(keys for names, own in DIFFERENCES.items() if converting.matches(name, names) for keys in own)
    compared = [key for key in theirs.keys() | ours.keys() if not converting.matches(key, stated)]
    assert len(compared) > 60 and {key: ours.get(key) for key in compared} == {key: theirs.get(key) for key in compared}


@pytest.mark.parametrize(
    ("settings", "steps", "chunk"),
    [
        (["env.id=libero_10"], 480, 10),
        (["env.id=long/3"], 480, 10),
        (["env.id=goal_swap"], 320, 5),
        (["env.id=spatial+goal"], 320, 5),
        (["env.id=libero_90", "policy.path=owner/name"], 480, 10),
        (["env.id=libero_10", "env.chunk=4", "env.train_max_steps=100"], 100, 4),
        (["env=metaworld"], 240, 5),
    ],
)
def test_a_suite_brings_its_own_settings_unless_they_are_given(settings, steps, chunk):
    config = recipes.build("libero_ppo_pi0", settings)
    assert (config.env.train_max_steps, config.env.chunk) == (steps, chunk)
    assert "per_suite" not in recipes.dump(config)
