"""Rows and reward functions as verl's and TRL's users write them, on a model whose completions are known."""

import json

import pytest
from transformers import AutoTokenizer

from common import ROOT, train, write_rows
from parrot import CALL
from ranks import collect
from triga import RunError, UserError
from triga.config import recipes
from triga.results.intervals import wilson
from triga_reasoning import grader
from triga_reasoning.data import DataConfig
from triga_reasoning.grader import places

ON_A_LINE, IN_TAGS = "6*7? End with a line Answer: N", "5+8? Reply in <answer></answer>."
SPY = (
    "import json\ndef show(prompt, raw_solution_str):\n    print(json.dumps([prompt, raw_solution_str]))\n    return 0"
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def verl_row(question, truth, source="mine"):
    return {"data_source": source, "prompt": [user(question)], "reward_model": {"ground_truth": truth}}


@pytest.fixture
def job(parrot, tmp_path):
    """Takes one step on one row, and returns its metrics. `reward` is the source of a file with one function."""

    def run(row, *settings, reward=None, model="plain"):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        rows = write_rows(folder / "rows.jsonl", [row])
        if reward:
            (folder / "mine.py").write_text(reward)
            settings = (f"reward.function={folder}/mine.py:{reward.partition('def ')[2].partition('(')[0]}", *settings)
        sizes = ["rollout.groups=1", "rollout.group_size=2", "rollout.temperature=0.1", "rollout.max_new_tokens=80"]
        files = [
            f"policy.path={parrot / model}",
            f"data.train={rows}",
            f"data.eval={rows}",
            "run.allow=[train_on_eval]",
        ]
        return train(folder / "run", "math_grpo", *files, *sizes, "run.steps=1", "reward.processes=0", *settings)[-1]

    return run


@pytest.fixture
def read(tmp_path):
    def first(row, **keys):
        rows = write_rows(tmp_path / "rows.jsonl", [row])
        return DataConfig(str(rows), **keys).load(graded=True)["data.train"][0]

    return first


# What the model is asked


@pytest.mark.parametrize(
    ("choices", "answer", "gold"),
    [
        (["4", "6", "9", "7"], 3, "D"),
        (["4", "6", "9", "7"], "7", "D"),
        (["4", "6", "9", "7"], 7, "D"),
        (["4", "6", "9", "7"], "D", "D"),
        (["A. 4", "B. 6", "C. 9", "D. 7"], "D", "D"),
        ({"text": ["4", "6", "9", "7"], "label": ["1", "2", "3", "4"]}, "4", "D"),
        ({"A": "4", "B": "6", "C": "9", "D": "7"}, "D", "D"),
    ],
)
def test_choices_are_listed_and_the_answer_is_a_letter(choices, answer, gold, read):
    problem = read({"question": "Which is prime?", "choices": choices, "answer": answer})
    assert problem.prompt.startswith("Which is prime?\n\nA. 4\nB. 6\nC. 9\nD. 7\n") and problem.gold == gold


def test_choices_can_stay_hidden_and_an_answer_must_be_one_of_them(read):
    row = {"question": "Which is prime?", "choices": ["4", "7"], "answer": "B"}
    assert (read(row, list_choices=False).prompt, read(row, list_choices=False).gold) == ("Which is prime?", "7")
    with pytest.raises(UserError, match="'11', which is none of its 2 choices"):
        read(row | {"answer": 11})


def test_context_goes_before_the_question_or_an_error_names_its_column(read):
    story, row = "A baker has 48 rolls and packs them in 6 equal boxes.", {"Question": "How many each?", "Answer": 8.0}
    assert read(row | {"Body": story}).prompt == f"{story}\n\nHow many each?"
    assert read(row | {"tale": story}, context_keys=["tale"]).prompt == f"{story}\n\nHow many each?"
    assert read(row | {"tale": story}, context_keys=[]).prompt == "How many each?"
    with pytest.raises(UserError, match=r"data\.context_keys=\[tale]"):
        read(row | {"tale": story})
    assert read({"instruction": "Add them.", "input": "2 and 2", "answer": 4}).prompt == "Add them.\n\n2 and 2"


def test_a_system_prompt_a_tool_call_and_the_word_image_are_kept(read):
    system = {"role": "system", "content": "Be brief."}
    assert read({"system": "Be brief.", "question": "2+2?", "answer": 4}).messages("") == [system, user("2+2?")]
    calls = [{"type": "function", "function": {"name": "calculate", "arguments": {"expression": "8*9"}}}]
    messages = [user("8*9?"), assistant(None, tool_calls=calls), {"role": "tool", "content": "72"}]
    problem = read({"messages": [*messages, assistant("\\boxed{72}")]})
    assert problem.prompt == [messages[0], assistant("", tool_calls=calls), messages[2]] and problem.gold == "72"
    assert read({"problem": "Count.\n<image>", "answer": 2}).messages("") == [user("Count.\n<image>")]


def test_a_prefill_is_continued_or_an_error_names_the_setting(job, capsys):
    row = verl_row("3+3? Box it.", "6")
    row["prompt"].append(assistant("<think>"))
    job(row, "data.prefill=true", "run.eval_every=0", reward=SPY)
    assert json.loads(capsys.readouterr().out.splitlines()[0]) == [
        "u:3+3? Box it.<end>a:<think>",
        "easy</think>\\boxed{6}",
    ]
    with pytest.raises(UserError, match=r"set data\.prefill=true"):
        job(row, "run.steps=0")


def test_a_prompt_that_is_already_templated_is_refused(job):
    with pytest.raises(UserError, match=r"holds <end>, a token of the chat template.*data\.chat=false"):
        job(verl_row("s:Be brief.<end>u:5+8?<end>a:<think>", "13"), "run.steps=0")


def test_fine_tuning_trains_on_each_of_the_assistants_turns_as_written(job, parrot, tmp_path):
    settings = [f"policy.path={parrot / 'plain'}", "algorithm=sft", "rollout.groups=1", "rollout.group_size=1"]
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": "6*7"}}}
    messages = [user("6*7?"), assistant(None, tool_calls=[call]), {"role": "tool", "content": "42"}]
    messages += [assistant("It is 42."), user("Make 20."), assistant("<answer>4*5</answer>")]
    config = recipes.load(
        "math_grpo", [*settings, f"data.train={write_rows(tmp_path / 'rows.jsonl', [{'messages': messages}])}"]
    )
    _, batch = collect(config)
    decode = AutoTokenizer.from_pretrained(parrot / "plain").decode
    turns = zip(batch.inputs["prompt"].tuples(), batch.inputs["completion"].tuples(), strict=True)
    assert [(decode(prompt), decode(completion)) for prompt, completion in turns] == [
        ("u:6*7?<end>a:", f"{CALL}<end>"),
        (f"u:6*7?<end>a:{CALL}<end>t:42<end>a:", "It is 42.<end>"),
        (f"u:6*7?<end>a:{CALL}<end>t:42<end>a:It is 42.<end>u:Make 20.<end>a:", "<answer>4*5</answer><end>"),
    ]
    assert job({"messages": messages}, "algorithm=sft")["grad_norm"] > 0


@pytest.mark.parametrize("most_loaded", [1, 9])
def test_fine_tuning_passes_over_a_last_word_by_the_user_and_a_reply_beyond_the_context(
    most_loaded, job, tmp_path, caplog
):
    chats = [[user("a"), assistant("bc"), user("Thanks.")], [user("a"), assistant("b" * 3000)]]
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    sft = ["algorithm=sft", "rollout.groups=2", "run.eval_every=0", f"data.max_loaded_rows={most_loaded}"]
    assert job({"messages": chats[0]}, f"data.train={rows}", *sft)["length"] == 3
    assert "or with its reply than the model's 2048 tokens" in caplog.text


# Where the answer lies


@pytest.mark.parametrize(
    ("completion", "place", "source", "answer"),
    [
        ("Answer: 1\nNo.\n**Answer:** $2$", "auto", "math_dapo", "2"),
        ("Answer: 2", "auto", "mine", None),
        ("Answer: 2", "marked", "math_dapo", None),
        ("So \\boxed{2}.", "auto", "aime2024", "2"),
        ("<think>Answer: 2", "auto", "math_dapo", None),
        ("<answer>1</answer> <answer> 2 </answer>", "auto", "searchR1_nq", "2"),
        ("<answer>\\boxed{2}</answer>", "tags", "", "2"),
        ("<think><answer>2</answer></think>", "tags", "", None),
        ("One more.\n2\n", "last_line", "", "2"),
        ("final = 1; final = 2", r"final = (\d+)", "", "2"),
    ],
)
def test_places(completion, place, source, answer):
    marked = places.as_marked(completion, place, source)
    assert grader.grade(marked, "2").correct if answer else grader.final_answer(marked) is None


def test_an_answer_is_paid_where_its_data_source_or_the_setting_says(job, caplog):
    assert job(verl_row(ON_A_LINE, "42", "math_dapo"))["reward"] == 1
    assert job(verl_row(IN_TAGS, "13"), "reward.answer=tags")["eval/success"] == 1 and "earned 0" not in caplog.text
    assert job(verl_row(IN_TAGS, "13"))["reward"] == 0
    assert "no answer in any, where reward.answer=auto looks" in caplog.text and "<answer>13</answer>" in caplog.text
    with pytest.raises(UserError, match="Did you mean tags"):
        job(verl_row(IN_TAGS, "13"), "reward.answer=tag")


@pytest.mark.parametrize("model", ["plain", "special"])
def test_the_grader_and_the_tools_see_tags_that_are_special_tokens(model, job):
    assert job(verl_row("2+2? Box it.", "4"), model=model)["reward"] == 0
    tool = [f"tools=[{ROOT}/examples/reasoning/calculator.py:calculate]", "rollout.turns=2"]
    line = job(verl_row("6*7? Use the tool.", "42"), *tool, model=model)
    assert (line["reward"], line["turns"]) == (1, 2)


def test_a_unit_in_brackets_is_a_unit():
    assert grader.grade("So \\boxed{14}.", "14 (marbles)").correct
    assert not grader.grade("So \\boxed{14}.", "14 (million)").correct


def test_a_stop_string_ends_a_completion_which_is_then_not_cut_off(job):
    line = job(verl_row(ON_A_LINE, "42"), "rollout.stop=['sevens','never']")
    assert (line["length"], line["cut_off"], line["eval/length"]) == (len("Six sevens"), 0, len("Six sevens"))
    assert job(verl_row(ON_A_LINE, "42"), r'rollout.stop=["\nAns"]')["length"] == len("Six sevens.\nAns")
    assert job(verl_row("3+3? Box it.", "6"), "rollout.stop=['</think>']", model="special")["length"] == 6


# Evaluation


def test_top_k_and_top_p_narrow_only_evaluations(job):
    hot = ["rollout.temperature=3", "eval.temperature=3", "eval.samples=4", "optim.lr=0"]
    sets = ["eval.sets.nucleus.eval.top_p=0.01", "eval.sets.nucleus.eval.top_k=null", "eval.sets.all.eval.top_k=null"]
    line = job(verl_row("3+3? Box it.", "6"), *hot, "eval.top_k=1", *sets)
    assert [line[f"{name}success"] for name in ("", "eval/all/", "eval/", "eval/nucleus/")] == [0, 0, 1, 1]
    with pytest.raises(UserError, match="no effect at temperature 0"):
        job(verl_row("3+3? Box it.", "6"), "eval.top_p=0.5")


def test_repeats_of_a_prompt_are_attempts_at_one_problem(job, tmp_path):
    rows = [verl_row("3+3? Box it.", "6"), verl_row("9-1? Box it.", "8")] * 8
    settings = [f"data.eval={write_rows(tmp_path / 'repeated.jsonl', rows)}", "eval.temperature=0.1", "eval.samples=2"]
    line = job(rows[0], *settings, "run.steps=0")
    report = json.loads(next(tmp_path.glob("*/run/eval/step_0.json")).read_text())
    assert line["eval/avg@16"] == line["eval/pass@16"] == 0.5 and report["interval"] == list(wilson(1, 2))
    assert [(task["successes"], task["count"]) for task in report["tasks"]] == [(16, 16), (0, 16)]


# Reward functions


def test_success_follows_the_users_reward_and_its_other_keys_are_metrics(job):
    reward = """def score(solution_str, ground_truth):
        return {"score": 0.25, "acc": solution_str == f"<answer>{ground_truth['total']}</answer>", "tidy": 0.5}"""
    line = job(verl_row(IN_TAGS, {"total": 13}), reward=reward)
    assert [line[key] for key in ("success", "eval/success", "reward/acc", "eval/reward/tidy")] == [1, 1, 1, 0.5]
    half = "def score(**_): return 0.5"
    assert [job(verl_row(IN_TAGS, 13), f"reward.success_at={at}", reward=half)["success"] for at in (1, 0.5)] == [0, 1]


@pytest.mark.parametrize(
    "reward",
    [
        """def verls_batch(data_sources, solution_strs, ground_truths, extra_infos, bonus):
            return [bonus * (truth in text) for text, truth in zip(solution_strs, ground_truths)]""",
        """def trls(prompts, completions, ground_truth, bonus, **_):
            assert prompts[0] == [{"role": "user", "content": "3+3? Box it."}]
            return [bonus * (truth in each[0]["content"]) for each, truth in zip(completions, ground_truth)]""",
        """def asking(prompt, num_tokens, cut_off, turns, extra_info, bonus):
            given = prompt, num_tokens, cut_off, turns, extra_info["num_turns"]
            return bonus * (given == ("u:3+3? Box it.<end>a:", 16, False, 1, 2))""",
    ],
    ids=["verl's batch", "TRL's", "asking for more"],
)
def test_each_form_of_reward_function_is_called_as_its_authors_expect(reward, job):
    assert job(verl_row("3+3? Box it.", "6"), "reward.kwargs.bonus=3", reward=reward)["reward"] == 3


def test_mistakes_in_reward_functions(job, caplog):
    row = verl_row(IN_TAGS, "13")
    with pytest.raises(UserError, match=r"returned \[1\], and not a list of 2 scores"):
        job(row, "run.eval_every=0", "reward.retries=0", reward="def few(completions): return [1]")
    with pytest.raises(UserError, match=r"reward.kwargs.bonus is taken by no"):
        job(row, "reward.kwargs.bonus=3", reward="def score(solution_str): return 1")
    job(row, reward="def early_verl(solution_str): return 'a:' in solution_str")
    assert "solution_str holds no prompt" in caplog.text and "<answer>13</answer>" in caplog.text


@pytest.mark.parametrize(("most", "penalty"), [(24, 0), (22, 0.5), (16, 2)])
def test_the_length_penalty_grows_over_the_last_tokens(most, penalty, job):
    settings = [f"rollout.max_new_tokens={most}", "reward.overlong_tokens=8", "reward.overlong_penalty=2"]
    line = job(verl_row("3+3? Box it.", "6"), *settings)
    assert (line["length"], line["reward"], line["success"]) == (16, 1 - penalty, 1)


# Rewards that need something


@pytest.mark.parametrize(
    "reward",
    [
        "def mine(completion_ids, **kwargs):\n    return [0.25 * bool(ids) for ids in completion_ids]",
        "def mine(prompts, **kwargs):\n    return [0.25] * len(prompts)",
    ],
)
def test_a_reward_in_trls_form_need_not_read_the_completions(reward, job):
    assert job(verl_row(ON_A_LINE, "42"), reward=reward)["reward"] == 0.25


@pytest.mark.parametrize(
    "reward", ["import verl.utils\ndef mine(solution_str): ...", "def mine(solution_str):\n    import verl"]
)
def test_a_reward_that_imports_verl_is_told_what_to_do(reward, job):
    with pytest.raises(UserError, match=r"imports verl, which .* lacks\. Install it.*Triga's own grader"):
        job(verl_row(ON_A_LINE, "42"), reward=reward)


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_reward_that_is_cancelled_fails_as_any_other(kind, job):
    with pytest.raises(RunError, match=r"failed on(?s:.*)CancelledError"):
        job(
            verl_row(ON_A_LINE, "42"),
            "run.eval_every=0",
            "reward.retries=0",
            reward=f"import asyncio\n{kind} mine(solution_str): raise asyncio.CancelledError",
        )
