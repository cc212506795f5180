"""All about vLLM and SGLang that can be checked without them."""

import json
import sys

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from common import same, train, write_model
from triga import UserError, builders
from triga.builders import ExportOptions
from triga.cluster.placement import Cluster, place
from triga.config import recipes
from triga.device import Compute
from triga.weights import buckets
from triga.workers import roles
from triga_reasoning.engines.model import Model

CPU = Compute(torch.device("cpu"), torch.float32)
each_engine = pytest.mark.parametrize("engine", ["vllm", "sglang"])


def model_and_policy(text, folder, *overrides):
    config = recipes.load(str(text), ["engine=vllm", f"policy.path={folder}", *overrides])
    return Model(config, CPU), roles.build_policy(config, None, CPU)


@each_engine
def test_a_missing_engine_is_named_with_its_install_command_before_anything_starts(engine, text, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, engine, None)
    with pytest.raises(UserError, match=rf"engine={engine} is not installed.*agentic-{engine}"):
        train(tmp_path / "run", text, f"engine={engine}")
    assert not (tmp_path / "run/logs").exists()


@each_engine
def test_a_horizon_and_a_robot_are_refused(engine, text, robot):
    with pytest.raises(UserError, match=f"rollout.horizon needs the critic's value .* engine={engine} cannot give"):
        recipes.load(str(text), [f"engine={engine}", "rollout.horizon=4", "algorithm=ppo"])
    with pytest.raises(UserError, match=f"engine={engine} runs language models, and not policy=mlp"):
        recipes.load(str(robot), [f"engine={engine}"])


def test_a_temperature_that_vllm_would_change_is_refused(text):
    with pytest.raises(UserError, match=r"rollout\.temperature=0\.001, but engine=vllm samples only between"):
        recipes.load(str(text), ["engine=vllm", "rollout.temperature=0.001"])


@each_engine
def test_it_has_a_worker_of_its_own_and_may_span_gpus(engine, text):
    plan = place(recipes.load(str(text), [f"engine={engine}"]), Cluster(1, 1))
    assert not plan.in_process and "engine" in plan.sleepers
    plan = place(recipes.load(str(text), [f"engine={engine}", "engine.tensor_parallel=2"]), Cluster(1, 4))
    assert [placed.gpus for placed in plan.by_role["engine"]] == [(0, 1), (2, 3)]


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gpt2", "qwen3_moe"])
def test_the_trainers_tensors_become_the_checkpoints_a_bucket_at_a_time(architecture, text, tmp_path):
    model, policy = model_and_policy(text, write_model(tmp_path, architecture))
    stored = {name: t for bucket in buckets(policy.tensors().items(), 1) for name, t in model.as_stored(bucket).items()}
    assert same(stored, load_file(tmp_path / "model.safetensors"))


def test_a_routers_bias_is_never_rounded(text, tmp_path):
    folder = write_model(tmp_path / "model", "deepseek_v3")
    config = recipes.load(str(text), [f"policy.path={folder}", "engine=vllm"])
    name, bias = "model.layers.1.mlp.gate.e_score_correction_bias", torch.tensor([4.91, 4.92, 4.90, 4.93])
    narrow = Model(config, Compute(torch.device("cpu"), torch.bfloat16))
    builders.policy(config).export(None, {name: bias}, tmp_path / "out", ExportOptions("bfloat16"))
    for stored in (
        narrow.as_stored({name: bias, "lm_head.weight": bias}),
        load_file(tmp_path / "out/model.safetensors"),
    ):
        assert torch.equal(stored[name], bias) and stored["lm_head.weight"].dtype == torch.bfloat16


def test_peft_reads_the_adapter_as_the_trainer_has_it(text, tiny_model, tmp_path):
    model, policy = model_and_policy(text, tiny_model, "policy.lora_rank=2", "policy.lora_alpha=6")
    for tensor in policy.tensors().values():
        torch.nn.init.normal_(tensor, std=0.2)
    model.write_adapter({name: tensor.detach() for name, tensor in policy.tensors().items()}, tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 2
    theirs, ids = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model), tmp_path), torch.arange(9)
    torch.testing.assert_close(theirs(ids[None]).logits, policy.model(ids[None]).logits)


def test_adapters_on_stacked_experts_are_refused(text, tmp_path):
    model, policy = model_and_policy(text, write_model(tmp_path, "qwen3_moe"), "policy.lora_rank=2")
    with pytest.raises(UserError, match=r"gives model\.layers\.0\.mlp\.\S+ an adapter, which engine=vllm cannot take"):
        model.write_adapter(policy.tensors(), tmp_path)


def test_a_server_gets_the_engines_settings_and_its_key_out_of_sight(text, tmp_path):
    own = ["engine.tensor_parallel=2", "engine.kwargs.on=true", "engine.kwargs.off=false", "engine.kwargs.deep.a=1"]
    vllm, sglang = (recipes.load(str(text), [f"engine={name}", *own]).engine for name in ("vllm", "sglang"))
    argv, env = vllm.serve_command(tmp_path, "::1", 80, "secret")
    assert {"--host=::1", "--port=80", "--tensor-parallel-size=2", "--on", "--no-off", '--deep={"a": 1}'} <= set(argv)
    assert env["VLLM_API_KEY"] == "secret" and "secret" not in str(argv)
    argv, env = sglang.serve_command(tmp_path, "::1", 80, "secret")
    assert {f"--model-path={tmp_path}", "--tp-size=2", "--on"} <= set(argv) and "secret" not in str(argv)
    assert env["TRIGA_API_KEY"] == "secret"
