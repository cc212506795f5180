"""What a verl user and a deployer do, with the real vLLM."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import openai
import pytest

from common import TEMPLATE, VARYING_REWARD, metrics, same, train, weights, write_tokenizer
from jobs import free_port, ray_cluster, run
from standalone import settings, write_wide_model
from triga import cli

pytestmark = pytest.mark.vllm

VERL = {
    "algorithm": "adv_estimator=grpo use_kl_in_reward=False",
    "data": "train_batch_size=16 max_prompt_length=512 max_response_length=1024 filter_overlong_prompts=True "
    "truncation='error' shuffle=False",
    "actor_rollout_ref.model": "lora_rank=64 lora_alpha=32 use_remove_padding=True enable_gradient_checkpointing=True",
    "actor_rollout_ref.actor": "optim.lr=3e-6 ppo_mini_batch_size=16 ppo_micro_batch_size_per_gpu=4 use_kl_loss=True "
    "kl_loss_coef=0.001 kl_loss_type=low_var_kl entropy_coeff=0 fsdp_config.param_offload=False "
    "fsdp_config.optimizer_offload=False",
    "actor_rollout_ref.rollout": "log_prob_micro_batch_size_per_gpu=16 tensor_model_parallel_size=2 name=vllm "
    "gpu_memory_utilization=0.6 n=4 load_format=safetensors layered_summon=True",
    "actor_rollout_ref.ref": "log_prob_micro_batch_size_per_gpu=16 fsdp_config.param_offload=True",
    "trainer": "val_before_train=False critic_warmup=0 logger=[console] project_name=gsm8k experiment_name=lora "
    "n_gpus_per_node=4 nnodes=1 default_local_dir='ckpts/${trainer.project_name}' save_freq=20 test_freq=5 "
    "total_epochs=1",
}


def test_verls_command_line_trains_on_a_cluster_that_is_running(test_data, tmp_path, capsys):
    parquet, model = test_data / "verl_parquet/gsm8k_test.parquet", write_wide_model(tmp_path / "model")
    given = [f"{section}.{setting}" for section, line in VERL.items() for setting in line.split()]
    given += [f"data.train_files={parquet}", f"data.val_files={parquet}", f"actor_rollout_ref.model.path={model}"]
    assert cli.main(["from-verl", *given]) == 0
    recipe = capsys.readouterr().out
    assert "MAY CHANGE" not in recipe
    (tmp_path / "recipe.yaml").write_text(recipe)
    overrides = [*settings("vllm"), "smoke=true", VARYING_REWARD, "run.save_every=1"]
    with ray_cluster(nodes=1, gpus=0) as (env, _):
        run(tmp_path / "run", tmp_path / "recipe.yaml", *overrides, env=env)
    _, *steps = metrics(tmp_path / "run")
    assert [line["grad_norm"] > 0 and line["logprob_gap"] < 1e-3 and "loss/kl" in line for line in steps] == [True] * 2
    assert not same(weights(tmp_path / "run", 1), weights(tmp_path / "run", 2))


def test_vllm_serves_an_export_to_the_openai_client(text, tmp_path):
    thinks = TEMPLATE + "{% if enable_thinking is defined and not enable_thinking %}(no){% endif %}"
    write_tokenizer(write_wide_model(tmp_path / "model"), thinks)
    chosen = [f"policy.path={tmp_path / 'model'}", "policy.thinking=false", "policy.lora_rank=4", "optim.lr=3e-2"]
    train(tmp_path / "run", text, *chosen)
    before, after = (
        [json.loads(f.read_text()) for f in sorted(tmp_path.glob(f"run/episodes/step_{n}/*"))] for n in (0, 2)
    )
    assert [row["completion"] for row in before] != [row["completion"] for row in after]
    folder = str(tmp_path / "export")
    assert cli.main(["export", str(tmp_path / "run"), "--to", folder]) == 0

    port, own = free_port(), [*settings("vllm")[1:], "engine.kwargs.dtype=float32", "engine.kwargs.max_model_len=256"]
    command = [sys.executable, "-m", "triga", "serve", folder, "--port", str(port), "--api-key", "secret", *own]
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="secret", http_client=direct)

    def ask(question="test +1", **options):
        request = {"messages": [{"role": "user", "content": question}], "max_tokens": 6, "temperature": 0} | options
        return client.chat.completions.create(model=folder, **request)

    def said(*question, **options):
        return ask(*question, **options).choices[0].message.content

    with subprocess.Popen(command, start_new_session=True) as server:
        try:
            models, deadline = None, time.monotonic() + 600
            while not models:
                assert server.poll() is None and time.monotonic() < deadline
                with suppress(openai.APIConnectionError):
                    models = client.models.list().data
            assert models[0].owned_by == "vllm"
            for row in after:  # vLLM keeps a stop token's text, unless it is a special one
                answer = said(row["prompt"].partition("<turn>")[0])
                assert row["completion"] in (answer, answer[:-1])
            hot = {"temperature": 2, "seed": 0}
            assert said(**hot) != said() == said(**hot, top_p=1e-6) == said(**hot, extra_body={"top_k": 1})
            long = {"max_tokens": 40, "extra_body": {"ignore_eos": True}}
            assert said(presence_penalty=-2, **long) != said(presence_penalty=2, **long)
            thinking = ask(extra_body={"chat_template_kwargs": {"enable_thinking": True}})
            assert thinking.usage.prompt_tokens == ask().usage.prompt_tokens - len("(no)")
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def test_a_teacher_scores_what_vllm_samples(text, tmp_path):
    model = write_wide_model(tmp_path / "model")
    distilling = ["algorithm=distill", f"policy.path={model}", f"teacher.path={model}", "data.max_prompt_tokens=32"]
    run(
        tmp_path / "run",
        text,
        *distilling,
        *settings("vllm"),
        "optim.lr=1e-3",
        "algorithm.entropy_coef=1",
        "run.eval_every=0",
    )
    first, second = metrics(tmp_path / "run")
    assert abs(first["teacher_kl"]) < 1e-4 < abs(second["teacher_kl"]), "the student starts as the teacher, and moves"
