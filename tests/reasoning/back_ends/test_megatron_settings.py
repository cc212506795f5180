"""What `trainer=megatron` refuses, and what `triga plan` knows of it. Nothing here needs Megatron."""

import json
import re

import pytest

from common import MIXTURE, QWEN
from triga import UserError, cli
from triga.config import recipes
from triga_reasoning.verl import recipe as verl

R1 = {"model_type": "deepseek_v3", "hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128}
R1 |= {"num_hidden_layers": 61, "vocab_size": 129280, "moe_intermediate_size": 2048, "n_routed_experts": 256}
R1 |= {"n_shared_experts": 1, "n_group": 8, "topk_group": 4, "num_experts_per_tok": 8, "norm_topk_prob": True}
MOONLIGHT = R1 | {"hidden_size": 2048, "intermediate_size": 11264, "num_attention_heads": 16, "num_hidden_layers": 27}
MOONLIGHT |= {"vocab_size": 163840, "moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2}
MOONLIGHT |= {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 6}


def plan(folder, model, recipe, *overrides):
    (folder / "config.json").write_text(json.dumps(model))
    return cli.main(["plan", recipe, f"policy.path={folder}", "cluster.gpus_per_node=8", *overrides])


@pytest.mark.parametrize(
    ("recipe", "model", "billions"),
    [
        ("qwen3_megatron", QWEN, 8.2),
        ("qwen3_moe", MIXTURE, 30.5),
        ("moonlight", MOONLIGHT, 16),
        ("deepseek_r1", R1, 671),
    ],
)
def test_each_recipe_is_planned_within_the_gpus_that_it_names(recipe, model, billions, tmp_path, capsys):
    gpus, size = map(int, re.findall(r"\d+", recipes.shipped()[f"math_grpo_{recipe}"].needs))
    assert plan(tmp_path, model, f"math_grpo_{recipe}", f"cluster.nodes={gpus // 8}") == 0
    printed = capsys.readouterr().out
    assert float(re.search(r"about (\S+) M", printed)[1].replace(",", "")) == pytest.approx(1000 * billions, rel=0.06)
    assert size / 4 < max(map(float, re.search(r"the fullest GPU +(.*)", printed)[1].split())) < size
    assert re.search(r"\d tensor x \d pipeline x 1 context x \d+ data parallel", printed)


@pytest.mark.parametrize(
    ("model", "setting", "message"),
    [
        (QWEN | {"model_type": "gemma2"}, "run.seed=0", "the architecture gemma2.*trainer=fsdp"),
        (QWEN | {"attention_bias": True}, "run.seed=0", "attention_bias=True. Use trainer=fsdp"),
        (R1 | {"topk_group": 2}, "run.seed=0", "num_experts_per_tok=8. Use trainer=fsdp"),
        (QWEN, "policy.lora_rank=8", "policy.lora_rank. Use trainer=fsdp"),
        (QWEN, "algorithm=ppo", "a critic.*trainer=fsdp"),
        (QWEN, "warmup.episodes=4", "warmup.episodes. Use trainer=fsdp"),
        (QWEN, "trainer.tensor_parallel=3", "32 attention heads"),
        (QWEN, "trainer.context_parallel=64", "32 attention heads"),
        (QWEN, "trainer.pipeline_parallel=37", "36 layers"),
        (QWEN, "trainer.pipeline_parallel=3", "pipeline_parallel=3 does not divide the trainer's 8 ranks"),
        (QWEN, "trainer.expert_parallel=2", "needs a mixture"),
        (MIXTURE, "trainer.expert_parallel=3", "128 experts"),
        (MIXTURE, "trainer.expert_parallel=16", "expert_parallel=16 does not divide the trainer's 8 ranks"),
    ],
)
def test_what_cannot_run_is_named(model, setting, message, tmp_path, capsys):
    assert plan(tmp_path, model, "math_grpo_qwen3", "trainer=megatron", "cluster.nodes=1", setting) == 2
    assert re.search(message, capsys.readouterr().err)


def test_a_robot_is_refused_and_smoke_undoes_the_parallel_sizes(robot):
    with pytest.raises(UserError, match=r"policy=mlp. Use trainer=fsdp"):
        recipes.load(str(robot), ["trainer=megatron"])
    assert recipes.load("math_grpo_qwen3_moe", ["smoke=true"]).trainer.replica_ranks == 1


def test_a_forgotten_choice_is_named_and_verls_sizes_are_carried_over(tmp_path):
    with pytest.raises(UserError, match=r"It belongs to trainer=megatron"):
        recipes.load("math_grpo_qwen3", ["trainer.tensor_parallel=2"])
    actor = ["strategy=megatron", "megatron.tensor_model_parallel_size=2", "megatron.expert_model_parallel_size=4"]
    actor.append("loss_agg_mode=seq-mean-token-mean")
    others = ["algorithm.adv_estimator=grpo", "actor_rollout_ref.rollout.n=4", "actor_rollout_ref.model.path=a/b"]
    recipe, notes = verl.convert(
        [*others, "data.train_files=a/b", *(f"actor_rollout_ref.actor.{key}" for key in actor)]
    )
    (tmp_path / "recipe.yaml").write_text(recipe)
    assert (
        recipes.load(str(tmp_path / "recipe.yaml")).trainer.layout(8).startswith("2 tensor x 1 pipeline") and not notes
    )
