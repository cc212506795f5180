"""`triga from-verl`."""

import shlex

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import train
from triga import UserError
from triga.config import recipes
from triga.rollout.schedule import training_episodes
from triga_envs import Spec
from triga_reasoning.cli import shell, verl

SCRIPT = r"""
set -x  # it's traced; not.a.setting=1
export ROOT=/models/team  LR="${LR:-2e-6}"
length=$((1024 * 2 + 16))
touch ran; $(touch ran)
ACTOR=(
    actor_rollout_ref.actor.optim.lr=$LR  # a comment
    "actor_rollout_ref.actor.clip_ratio_high=0.28"
)
python3 -m verl.trainer.main_ppo \
    algorithm.adv_estimator=grpo data.shuffle=False \
    data.train_files="['$DATA/train.jsonl']" \
    data.train_batch_size=2 data.max_response_length=${length} \
    actor_rollout_ref.model.path=${MODEL:-"$ROOT/qwen"} \
    actor_rollout_ref.model.lora_rank=4 actor_rollout_ref.model.lora_alpha=2 \
    actor_rollout_ref.actor.ppo_mini_batch_size=1 actor_rollout_ref.rollout.n=4 \
    actor_rollout_ref.actor.use_kl_loss=True actor_rollout_ref.rollout.name=hf \
    actor_rollout_ref.actor.fsdp_config.param_offload=False actor_rollout_ref.rollout.top_p=0.9 \
    actor_rollout_ref.rollout.top_k=-1 trainer.logger='["console"]' +trainer.experiment_name='a b' \
    trainer.default_local_dir='runs/${trainer.experiment_name}' trainer.total_epochs=2 "${ACTOR[@]}" $@
"""


def converted(arguments, tmp_path, *settings):
    text, notes = verl.convert(list(map(str, arguments)))
    (tmp_path / "recipe.yaml").write_text(text)
    return recipes.load(str(tmp_path / "recipe.yaml"), settings), notes


def test_a_script_is_read_not_run_and_its_recipe_trains(text, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DATA", str(text.parent))
    (tmp_path / "run.sh").write_bytes(SCRIPT.replace("\n", "\r\n").encode())
    assert "path: /models/team/qwen" in verl.convert(["run.sh"])[0]
    config, notes = converted(["run.sh", f"actor_rollout_ref.model.path={tiny_model}"], tmp_path)
    assert not (tmp_path / "ran").exists() and not list(config.unused_keys())
    assert (config.optim.lr, config.optim.weight_decay, config.optim.minibatch_decisions) == (2e-6, 0.01, 4)
    assert (config.rollout.max_new_tokens, config.rollout.shuffle, config.run.dir) == (2064, False, "runs/a b")
    algorithm = config.algorithm
    assert (algorithm.clip_low, algorithm.clip_high, algorithm.dual_clip, algorithm.aggregation) == (
        0.2,
        0.28,
        3,
        "mean",
    )
    assert (algorithm.kl_coef, algorithm.kl_estimator, config.policy.lora_alpha) == (0.001, "k3", 2)
    assert [note for note in notes if "MAY CHANGE" in note] == [
        "actor_rollout_ref.rollout.top_p=0.9: MAY CHANGE THE RESULT."
    ]
    assert len(notes) == 2
    # Five problems fill two steps of two, twice.
    assert [line["step"] for line in train(tmp_path / "run", "recipe.yaml", "rollout.max_new_tokens=2")] == [1, 2, 3, 4]


def test_an_epoch_keeps_its_order_if_asked_and_drops_what_fills_no_step():
    spec, numbers = Spec("abcde", range(5), range(0), 0), torch.arange(8)
    assert training_episodes(spec, 0, 1, numbers, shuffle=False, multiple=2)["task"].tolist() == [0, 1, 2, 3] * 2
    first, second = training_episodes(spec, 0, 1, numbers, multiple=2)["task"].view(2, 4).tolist()
    assert len(set(first)) == len(set(second)) == 4 and first != second


@pytest.mark.parametrize("estimator", ["gae", "rloo", "reinforce_plus_plus"])
def test_other_estimators_compose_with_no_idle_key(estimator, text, tmp_path):
    given = [f"algorithm.adv_estimator={estimator}", "actor_rollout_ref.rollout.n=2", "algorithm.use_kl_in_reward=True"]
    given += [
        "actor_rollout_ref.rollout.name=hf",
        "actor_rollout_ref.model.path=a/b",
        f"data.train_files={text.parent}",
    ]
    config, notes = converted(given, tmp_path)
    assert not list(config.unused_keys()) and (config.algorithm.kl_in, config.algorithm.kl_estimator) == (
        "reward",
        "k1",
    )
    assert any("critic is a head" in note for note in notes) == (estimator == "gae") and config.run.epochs == 30


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("absent.sh", "there is no script"),
        ("algorithm.adv_estimator=remax", "no counterpart. These have: grpo"),
        ("data.shuffle=False data.seed=1", "holds several settings"),
        ("data.train_batch_size=many", "must be a number"),
        ("actor_rollout_ref.model.path=${NOBODY}", "nothing says what that stands for"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(UserError, match=message):
        verl.convert([arguments])


@given(st.lists(st.text("ab.=/ '\"#;()\\", min_size=1), min_size=1, max_size=4))
def test_quoted_words_come_back_as_they_were(tmp_path_factory, words):
    (script := tmp_path_factory.getbasetemp() / "words.sh").write_text(" \\\n  ".join(map(shlex.quote, words)))
    assert shell.words(script) == words
