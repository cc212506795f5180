"""`triga from-verl`."""

import shlex
import subprocess
from operator import attrgetter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from common import ROOT, train
from triga import UserError
from triga.config import recipes
from triga.rollout.schedule import training_episodes
from triga_envs import Spec
from triga_reasoning.verl import recipe as verl
from triga_reasoning.verl import script, unknown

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
    changing = [note.partition("=")[0] for note in notes if "MAY CHANGE" in note]
    assert changing == ["actor_rollout_ref.actor.loss_agg_mode", "actor_rollout_ref.rollout.top_p"]
    assert len(notes) == 3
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
        (
            "actor_rollout_ref.model.path=${NOBODY}",
            "nothing says what that stands for. Add actor_rollout_ref.model.path=",
        ),
        ("algorithm.adv_estimator=rloo_vectorized", r"(?s)Triga would refuse.*Add actor_rollout_ref.rollout.n=VALUE"),
        ("data.shuffle=maybe", "must be True or False"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(UserError, match=message):
        verl.convert([arguments])


@given(st.lists(st.text("ab.=/ '\"#;()\\", min_size=1), min_size=1, max_size=4))
def test_quoted_words_come_back_as_they_were(tmp_path_factory, words):
    (file := tmp_path_factory.getbasetemp() / "words.sh").write_text(" \\\n  ".join(map(shlex.quote, ["run", *words])))
    assert script.commands(file) == [["run", *words]]


@pytest.mark.parametrize(
    "text",
    [
        'OUT=${OUT:-"${PWD}/ckpt"}; run "$OUT" x=1 "y=2"',
        'A=(\n a\n # b \\\n c \'d e\'\n); A+=(f); run "${A[@]}" ${A[@]} ${#A[@]} "${A[*]}" ${A[1]} "${A[@]:1:2}"',
        'p=x; F=${F:-["/a b"]}; G=${G:-["$p","c"]}; run "$F" $G',
        "a=1 b=2; d=$a/$b/$a/c; e=$a-$b-$a; run $d $e k=$a/x-$b/y",
        'n=7; run $((n / 2)) $((-n / 2)) $(( ${n} * (2 + 1) % 4 )) "$((2**10))"',
        "p=/a/B.tar.gz; run ${p##*/} ${p#*.} ${p%.*} ${p%%.*} ${p,,} ${p/a/z} ${p//a/z} ${#p} ${p:3:1}",
        'run "$(basename /a/b.c)" $(cd / && pwd) "$(echo a)b"',
        'e=; run "${e:-a b}" ${e:-a b} "${e-x}" ${e:+y} ${u:=z} $u "$e" $e $none',
        'm=b; if [ "$m" = a ]; then r=1; elif [[ $m == b* && -z "$none" ]]; then r=2; else r=3; fi; run $r',
        'case "$1" in a|b) r=1;; f*) r=2;; *) r=3;; esac; shift; run $r "$@" $# "${@:2}"',
        "f() { local x=$1; y=$x$x; }; x=0; f 4; (x=9); run $x $y; [ $y -gt 5 ] || run no; [ $y -gt 50 ] && run no",
        "f() { run $x; }; x=0; x=1 f; f",
        "a=1; export b=2; set -a; c=3; set +a; d=4 bash -c 'run ${a:-no} $b $c $d'",
        'for s in 1 2 3; do [ $s = 2 ] && continue; all="$all $s"; done; run $all',
        "while [ $# -gt 1 ]; do last=$1; shift; done; run $last",
        'c="run a\\\\ b"; eval "$c"; run con\\\ntinued \\$x "\\"q\\" \\n" \'$x\'',
        "run a \\\n  b \\\n  # c \\\nrun d 2>/dev/null e",
    ],
)
def test_a_script_gives_the_words_that_bash_gives(text, tmp_path):
    (file := tmp_path / "run.sh").write_text(text)
    arguments = ["first", "second one", "third"]
    printing = "run() { printf '%s|' run \"$@\"; echo; }; export -f run\n"
    printed = subprocess.run(["bash", "-c", printing + text, file, *arguments], capture_output=True, text=True).stdout
    ours = ["".join(f"{unknown.without_unset(word)}|" for word in words) for words in script.commands(file, arguments)]
    assert ours == printed.splitlines() != []


MAIN = "python3 -m verl.trainer.main_ppo "
GRPO = "algorithm.adv_estimator=grpo actor_rollout_ref.rollout.n=8 "
ACTOR = "actor_rollout_ref.actor"


@pytest.fixture
def from_script(text, tmp_path):
    def convert(command, *arguments):
        (tmp_path / "run.sh").write_text(command)
        model = "model.partial_pretrain" if "sft" in command else "actor_rollout_ref.model.path"
        return converted([tmp_path / "run.sh", f"data.train_files={text.parent}", f"{model}=a/b", *arguments], tmp_path)

    return convert


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            f"{MAIN}{GRPO}{ACTOR}.policy_loss.loss_mode=gspo {ACTOR}.clip_ratio_low=0.0002",
            {"algorithm.name": "gspo", "algorithm.ratio": "decision", "algorithm.clip_low": 0.0002},
        ),
        (
            f"{MAIN}{GRPO}reward_model.enable=True reward_model.model.path=owner/judge trainer.val_before_train=False",
            {"reward.model": "owner/judge", "run.eval_at_start": False},
        ),
        (
            f"{MAIN}{GRPO}actor_rollout_ref.rollout.multi_turn.tool_config_path={ROOT}/mkdocs.yml "
            "actor_rollout_ref.rollout.multi_turn.max_user_turns=2 actor_rollout_ref.rollout.multi_turn.enable=True",
            {"tools": [f"{ROOT}/mkdocs.yml"], "rollout.turns": 3, "rollout.tool_reply_chars": 256},
        ),
        (
            f"{MAIN}{GRPO}algorithm.rollout_correction.rollout_is=sequence algorithm.rollout_correction.rollout_rs="
            "seq_mean_k1 algorithm.rollout_correction.rollout_rs_threshold=0.5_4.0",
            {
                "algorithm.importance_by_episode": True,
                "algorithm.importance_cap": 2,
                "algorithm.keep_ratios": [0.25, 2],
            },
        ),
        (
            f"{MAIN}{GRPO}{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10",
            {"algorithm.surrogate": "cispo", "algorithm.clip_low": 1},
        ),
        (
            f"ray job submit -- python3 -m recipe.dapo.main_dapo {GRPO}algorithm.filter_groups.enable=True "
            "algorithm.filter_groups.max_num_gen_batches=10 reward_model.overlong_buffer.enable=True "
            "reward_model.overlong_buffer.len=128 reward_model.overlong_buffer.penalty_factor=0.5",
            {"algorithm.resample_rounds": 9, "reward.overlong_tokens": 128, "reward.overlong_penalty": 0.5},
        ),
        (
            f"{MAIN}{GRPO}{ACTOR}.optim.lr_warmup_steps_ratio=0.1 {ACTOR}.optim.warmup_style=cosine",
            {"optim.warmup_fraction": 0.1, "optim.decay": "cosine", "optim.final_lr_fraction": 0},
        ),
        (
            "torchrun --nproc_per_node=2 -m verl.trainer.fsdp_sft_trainer optim.lr=2e-5 trainer.total_epochs=3 "
            "data.prompt_key=extra_info data.prompt_dict_keys=['question']",
            {"algorithm.name": "sft", "optim.lr": 2e-5, "run.epochs": 3, "data.question_key": "extra_info.question"},
        ),
        (
            f"{MAIN}{GRPO}{ACTOR}.policy_loss.loss_mode=geo_mean {ACTOR}.clip_ratio_low=0.4",
            {"algorithm.surrogate": "gmpo", "algorithm.ratio": "decision", "algorithm.clip_low": 0.4},
        ),
        (
            f"{MAIN}{GRPO}{ACTOR}.policy_loss.loss_mode=sapo {ACTOR}.tau_neg=2",
            {"algorithm.surrogate": "sapo", "algorithm.sapo_tau_negative": 2},
        ),
        (
            f"{MAIN}{GRPO}{ACTOR}.policy_loss.loss_mode=gpg algorithm.adv_estimator=gpg",
            {"algorithm.surrogate": "cispo", "algorithm.clip_high": 0, "algorithm.group_std": False},
        ),
        (
            f"{MAIN}algorithm.adv_estimator=grpo",
            {"algorithm.advantage": "return", "algorithm.normalize": False, "rollout.group_size": 1},
        ),
        (
            f"{MAIN}{GRPO}actor_rollout_ref.rollout.val_kwargs='{{do_sample:True,temperature:0.6,top_p:0.9,top_k:-1}}'",
            {"eval.temperature": 0.6, "eval.top_p": 0.9, "eval.top_k": None},
        ),
        (f"{MAIN}--config-name ppo_megatron_trainer {GRPO}", {"trainer.name": "megatron", "engine.name": "vllm"}),
        (f"{MAIN}--config-name=ppo_megatron_trainer data.seed=3", {"trainer.name": "fsdp", "engine.name": "vllm"}),
        (
            f"python -m verl.experimental.one_step_off_policy.main_ppo {GRPO}trainer.n_gpus_per_node=6 "
            "rollout.n_gpus_per_node=2",
            {"run.max_lag": 1, "placement.trainer": "0-5", "placement.engine": "6-7", "cluster.gpus_per_node": 8},
        ),
        (f'{MAIN}{GRPO}trainer.experiment_name="try-$(date +%m%d)"', {"run.dir": "checkpoints/verl_examples/try"}),
        (f"if [ ! -d data ]; then exit 1; else seed=4; fi; {MAIN}{GRPO}data.seed=$seed | tee log", {"run.seed": 4}),
    ],
)
def test_what_a_script_asks_for_is_in_its_recipe(command, expected, from_script):
    config, _ = from_script(command)
    assert {key: attrgetter(key)(config) for key in expected} == expected and not list(config.unused_keys())


def test_a_scripts_own_files_are_read(from_script, tmp_path):
    (tmp_path / "common.sh").write_text("RATE=3e-6")
    (tmp_path / "own.yaml").write_text("defaults: [ppo_trainer, _self_]\ndata: {seed: 5, max_response_length: 9}")
    own = f"--config-path={tmp_path} --config-name=own data.seed=6 {ACTOR}.optim.lr=$RATE"
    config, _ = from_script(f'source "$(dirname "$0")/common.sh"; {MAIN}{GRPO}{own}')
    assert (config.optim.lr, config.run.seed, config.rollout.max_new_tokens) == (3e-6, 6, 9)
    assert "--config-name gone: MAY CHANGE" in from_script(f"{MAIN}{GRPO}--config-name=gone")[1][0]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{MAIN}{GRPO}data.seed=$(cat seed)", r"data.seed=\$\(cat seed\), and nothing.*Add data.seed=VALUE"),
        (f"s=1; if nvidia-smi; then s=2; fi; {MAIN}{GRPO}data.seed=$s", "which depends on line 1.*Add data.seed"),
        (f"{MAIN}{GRPO}$(cat more)", "may hold settings that only the shell knows"),
        (f"for s in 1 2; do {MAIN}{GRPO}data.seed=$s; done", "may start 2 jobs, which differ in data.seed"),
        (f"{MAIN}{GRPO}\n  data.seed=1", "would run data.seed=1 as a command"),
        (f"python -m recipe.prime.main_prime {GRPO}", "starts recipe.prime.main_prime, whose method"),
        (f"[ $# -lt 1 ] && exit 1; {MAIN}{GRPO}", "If it needs arguments"),
        (f'\n{MAIN}{GRPO}"', "cannot be parsed as bash"),
        ("a=x; while [ 1 ]; do a=$a$a; done", "makes a longer than"),
        ("f() { f; }; f", "nested too deeply"),
    ],
)
def test_what_only_a_shell_could_tell_is_refused(command, message, from_script):
    with pytest.raises(UserError, match=message):
        from_script(command)
    if "Add data.seed" in message:
        assert from_script(command, "data.seed=7")[0].run.seed == 7


JOB = ["algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=4"]


@pytest.mark.parametrize(
    "setting",
    [
        "actor_rollout_ref.rollout.multi_turn.interaction_config_path=user.yaml",
        "reward_model.sandbox_fusion.url=http://127.0.0.1/run",
        "actor_rollout_ref.rollout.multi_turn.enable=True",
        "actor_rollout_ref.rollout.multi_turn.function_tool_path=tools.py",
        "actor_rollout_ref.rollout.agent.default_agent_loop=tool_agent",
    ],
)
def test_a_job_of_another_kind_is_not_turned_into_a_maths_job(setting):
    key = setting.partition("=")[0]
    with pytest.raises(UserError, match=f"add {key}=null"):
        verl.convert([*JOB, setting])
    assert verl.convert([*JOB, setting, f"{key}=null"])[0] == verl.convert(JOB)[0]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ([], "within each micro-batch"),
        ([f"{ACTOR}.ppo_micro_batch_size_per_gpu=4"], "it changes the tokens' weights"),
        ([f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm"], "the scale differs"),
        ([f"{ACTOR}.policy_loss.loss_mode=gspo", f"{ACTOR}.use_kl_loss=True"], "the KL and entropy terms"),
        ([f"{ACTOR}.policy_loss.loss_mode=sapo", f"{ACTOR}.entropy_coeff=0.01"], "the KL and entropy terms"),
        (["algorithm.adv_estimator=reinforce_plus_plus_baseline"], "whitens the advantages over tokens"),
        (["algorithm.adv_estimator=gae", f"{ACTOR}.loss_agg_mode=seq-mean-token-mean"], "the value loss"),
    ],
)
def test_a_gradient_that_differs_from_verls_is_named(settings, reason):
    (note,) = (note for note in verl.convert([*JOB, *settings])[1] if reason in note)
    assert "MAY CHANGE THE RESULT" in note


def test_a_gradient_that_is_verls_gets_no_note():
    assert verl.convert([*JOB, f"{ACTOR}.loss_agg_mode=seq-mean-token-mean"])[1] == []
