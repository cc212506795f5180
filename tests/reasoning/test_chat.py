"""A language model is exported, and served to the real OpenAI client."""

import http.client
import json

import openai
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from common import TEMPLATE, train, write_model, write_tokenizer
from serving import served
from test_deploy import export, trained
from triga import cli
from triga_reasoning.server import MOST_BYTES

IDS = torch.arange(3, 40)[None]
THINKS = TEMPLATE + "{% if enable_thinking is defined and not enable_thinking %}(no){% endif %}"


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("architecture", ["llama", "qwen3_moe", "gpt2", "deepseek_v3"])
def test_an_export_reloads_in_transformers_as_the_trainers_model(architecture, rank, text, tmp_path):
    base = write_model(tmp_path / "base", architecture, do_sample=True, top_k=1, eos_token_id=[1, 2])
    settings = [f"policy.path={base}", f"policy.lora_rank={rank}", "algorithm=ppo", "run.steps=1", "run.eval_every=0"]
    train(tmp_path / "run", text, *settings, *["policy.lora_alpha=8"] * bool(rank))
    expected, merged = trained(tmp_path / "run").model(IDS).logits, export(tmp_path / "run", tmp_path / "merged")
    models = [AutoModelForCausalLM.from_pretrained(merged)]
    if rank:
        models.append(
            AutoPeftModelForCausalLM.from_pretrained(export(tmp_path / "run", tmp_path / "lora", "--adapter"))
        )
    else:
        assert cli.main(["export", str(tmp_path / "run"), "--to", str(tmp_path / "lora"), "--adapter"]) == 2
    for model in models:
        torch.testing.assert_close(model(IDS).logits, expected, atol=1e-4, rtol=0)
    assert (AutoModelForCausalLM.from_pretrained(base)(IDS).logits - expected).abs().max() > 0.01
    generation = json.loads((merged / "generation_config.json").read_text())
    assert generation["eos_token_id"] == [1, 2] and "top_k" not in generation


def test_a_model_trained_on_bare_text_gets_a_template_that_adds_nothing(text, tmp_path):
    train(tmp_path / "run", text, "data.chat=false", "run.steps=0")
    tokenizer = AutoTokenizer.from_pretrained(export(tmp_path / "run", tmp_path / "export"))
    messages = [{"role": "user", "content": "min(1, 2) = "}]
    assert tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True) == "min(1, 2) = "


def test_the_openai_client_gets_the_trained_policys_answers(text, tmp_path):
    write_tokenizer(write_model(tmp_path / "base"), THINKS)
    train(tmp_path / "run", text, f"policy.path={tmp_path / 'base'}", "policy.thinking=false", "optim.lr=1e-2")
    before, after = (json.loads((tmp_path / f"run/episodes/step_{n}/episode_1.json").read_text()) for n in (0, 2))
    assert after["prompt"] == "test +1<turn>A:(no)" and before["completion"] != after["completion"]
    with served(export(tmp_path / "run", tmp_path / "export"), "--api-key", "secret", "engine=hf") as port:

        def ask(key="secret", **options):
            direct = openai.DefaultHttpxClient(trust_env=False)
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, http_client=direct)
            request = {"messages": [{"role": "user", "content": "test +1"}], "max_tokens": 6, "temperature": 0}
            return client.chat.completions.create(model=client.models.list().data[0].id, **request | options)

        def said(**options):
            return ask(**options).choices[0].message.content

        assert said() == after["completion"] == "".join(part.choices[0].delta.content for part in ask(stream=True))
        hot = {"temperature": 5, "seed": 0}
        assert said(**hot) == said(**hot) != said() == said(**hot, top_p=1e-6) == said(**hot, extra_body={"top_k": 1})
        assert said(presence_penalty=-2, max_tokens=30) != said(presence_penalty=2, max_tokens=30)
        thinking = ask(extra_body={"chat_template_kwargs": {"enable_thinking": True}})
        assert thinking.usage.prompt_tokens == ask().usage.prompt_tokens - len("(no)")
        with pytest.raises(openai.AuthenticationError):
            ask("wrong")
        for options in ({"n": 2}, {"logprobs": True}, {"messages": []}, {"top_p": 7}):
            with pytest.raises(openai.BadRequestError, match=next(iter(options))):
                ask(**options)
        slow, other = (http.client.HTTPConnection("127.0.0.1", port, timeout=30) for _ in range(2))
        slow.request("POST", "/v1/chat/completions", headers={"Content-Length": 9, "Authorization": "Bearer secret"})
        other.request("GET", "/health")
        assert other.getresponse().status == 200
        other.close()
        other.request(
            "POST", "/v1/chat/completions", headers={"Content-Length": MOST_BYTES + 1, "Authorization": "Bearer secret"}
        )
        assert other.getresponse().status == 413
        slow.close()
