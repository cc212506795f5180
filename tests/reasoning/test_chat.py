"""A language model is exported, and served to the real OpenAI client."""

import asyncio
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from common import TEMPLATE, train, write_model, write_tokenizer
from exports import export, trained
from serving import served
from triga import cli
from triga_reasoning.chat.http import MOST_BYTES
from triga_reasoning.chat.model import ChatModel
from triga_reasoning.chat.server import _Api
from triga_reasoning.config.text import CausalLMConfig

IDS = torch.arange(3, 40)[None]
THINKS = TEMPLATE + "{% if enable_thinking is defined and not enable_thinking %}(no){% endif %}"


@pytest.mark.slow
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


def test_a_served_model_calls_a_tool_and_reads_its_reply(parrot):
    model, chunks = ChatModel(CausalLMConfig(path=str(parrot / "special")), "float32"), []
    tools = [{"type": "function", "function": {"name": "calculate"}}]
    request = {"messages": [{"role": "user", "content": "6*7? Use the tool."}], "tools": tools, "temperature": 0}
    model.run(job := model.accept(request), chunks.append)
    (choice,), ((streamed,),) = job.answer()["choices"], (chunk["choices"] for chunk in chunks)
    (call,) = choice["message"]["tool_calls"]
    assert call["function"] == {"name": "calculate", "arguments": '{"expression": "6*7"}'}
    assert (streamed["finish_reason"], streamed["delta"]["tool_calls"]) == ("tool_calls", [{"index": 0, **call}])
    request["messages"] += [choice["message"], {"role": "tool", "tool_call_id": call["id"], "content": "42"}]
    assert model.infer(request)["choices"][0]["message"] == {"role": "assistant", "content": "\\boxed{42}"}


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
        for options in ({"n": 99}, {"logit_bias": {"1": 1}}, {"messages": []}, {"top_p": 7}):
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


@pytest.fixture(scope="module")
def port(parrot, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    train(folder / "run", text, f"policy.path={parrot / 'plain'}", "run.steps=0")
    with served(export(folder / "run", folder / "export"), "engine=hf") as port:
        yield port


@pytest.fixture(scope="module")
def ask(port):
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", http_client=direct, max_retries=0)
    request = {"model": "any", "messages": [{"role": "user", "content": "3+3? Box it."}], "temperature": 0}
    return lambda **options: client.chat.completions.create(**request | options)


def test_stop_n_and_text_parts(ask):
    reply = ask(stop=["\\box!", "y</think>"], n=2)
    assert [(each.message.content, each.finish_reason) for each in reply.choices] == [("<think>eas", "stop")] * 2
    assert len({each.message.content for each in ask(n=4, temperature=9, max_tokens=9, seed=0).choices}) == 4
    parts = [{"role": "user", "content": [{"type": "text", "text": "9-1? Box it."}]}]
    assert ask(messages=parts).choices[0].message.content == "\\boxed{7}"


def test_a_stream_comes_by_token_and_holds_back_what_may_be_a_stop(ask):
    options = {"stream_options": {"include_usage": True, "include_obfuscation": False}}
    options |= {"response_format": {"type": "text"}, "service_tier": "auto"}
    *chunks, last = ask(stream=True, stop=["ask", "box"], **options)
    texts = [chunk.choices[0].delta.content for chunk in chunks]
    assert texts == ["<think>", "e", "", "", "asy", "</think>", "\\", "", "", ""]
    assert chunks[-1].choices[0].finish_reason == "stop" and last.usage.completion_tokens == len(chunks)


def test_logprobs_are_the_models_own(ask, parrot):
    given = ask(logprobs=True, top_logprobs=2, temperature=3, seed=1, max_tokens=5).choices[0].logprobs.content
    tokenizer, model = (kind.from_pretrained(parrot / "plain") for kind in (AutoTokenizer, AutoModelForCausalLM))
    drawn = tokenizer.convert_tokens_to_ids([each.token for each in given])
    logits = model(torch.tensor([tokenizer.encode("u:3+3? Box it.<end>a:") + drawn[:-1]])).logits[0, -len(drawn) :]
    for each, token, expected in zip(given, drawn, logits.detach().log_softmax(-1), strict=True):
        assert each.logprob == pytest.approx(float(expected[token]), abs=1e-4)
        assert [top.logprob for top in each.top_logprobs] == pytest.approx(expected.topk(2).values.tolist(), abs=1e-4)


def test_a_hundred_clients_at_once_all_get_their_answers(ask):
    questions = {"9-1? Box it.": "\\boxed{7}", "5+8? Reply in <answer></answer>.": "<answer>13</answer>"}

    def answer(question):
        return ask(messages=[{"role": "user", "content": question}]).choices[0].message.content

    with ThreadPoolExecutor(100) as clients:
        assert list(clients.map(answer, [*questions] * 50)) == [*questions.values()] * 50


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (json.dumps({"messages": [{"role": "user", "content": "a " * 10**6}]}), "the prompt has over"),
        (json.dumps({"messages": [{"role": "user", "content": "a" * 3000}]}), "the prompt has 3005 tokens"),
        ('{"messages": [{"role": "user", "content": "\\ud83d"}]}', "half of a character"),
        ("[" * 10**6, "cannot be read as JSON"),
        (b"\xff{", "cannot be read as JSON"),
    ],
    ids=["huge", "long", "surrogate", "nested", "not text"],
)
def test_a_bad_body_gets_a_400(body, message, port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    connection.request("POST", "/v1/chat/completions", body)
    response = connection.getresponse()
    assert response.status == 400 and message in json.load(response)["error"]["message"]
    connection.close()


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_cancels_the_request(stream, tmp_path):
    model, jobs = ChatModel(CausalLMConfig(path=str(write_model(tmp_path))), "float32"), []
    model._vocabulary = replace(model._vocabulary, stop_ids=())
    model._model.register_forward_hook(lambda *_: time.sleep(0.01))  # or it could finish before the hang-up is seen
    accept = model.accept
    model.accept = lambda body: jobs.append(accept(body)) or jobs[0]
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1000, "stream": stream}
    messages = [{"type": "http.request", "body": json.dumps(body).encode()}]

    async def receive():
        while not messages and not (jobs and jobs[0].replies[0].ids):
            await asyncio.sleep(0.001)
        return messages.pop() if messages else {"type": "http.disconnect"}

    with ThreadPoolExecutor(1) as worker:
        scope = {"type": "http", "method": "POST", "path": "/v1/chat/completions", "headers": []}
        asyncio.run(_Api(model, None, worker).app()(scope, receive, lambda _: asyncio.sleep(0)))
    assert jobs[0].replies[0].ids and jobs[0].replies[0].finish_reason is None


def test_temperature_0_is_greedy_whatever_the_checkpoint_says(tmp_path):
    eager = {"do_sample": True, "temperature": 9.0, "repetition_penalty": 5.0}
    folders = write_model(tmp_path / "plain"), write_model(tmp_path / "eager", **eager)
    models = [ChatModel(CausalLMConfig(path=str(folder)), "float32") for folder in folders]
    assert len({model.generate("a", temperature=0, max_tokens=30) for model in models * 2}) == 1
