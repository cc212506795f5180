"""A row is read as it was meant, or is refused, in a file of any size."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import train, write_rows
from triga import UserError
from triga.cli.evaluate import evaluate
from triga.config import recipes
from triga_reasoning.data import DataConfig
from triga_reasoning.env.problems import Problems

CHAT = [{"role": "user", "content": "3+3?"}]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def read(tmp_path):
    def problems(content, name="rows.jsonl", **keys):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return DataConfig(str(tmp_path / name), **keys).load(graded=True)["data.train"]

    return problems


def write(file, rows):
    if file.suffix == ".parquet":
        pq.write_table(pa.Table.from_struct_array(pa.array(rows)), file)
        return file
    return write_rows(file, rows)


@pytest.mark.parametrize("latex", [r"\frac12", r"2\times3", r"\beta", r"\tan x", r"x\neq 1", r"\rho", r"\text{no}"])
def test_latex_with_single_backslashes_keeps_them(latex, read):
    (problem,) = read(f'{{"question": "Is it ${latex}$?", "answer": "{latex}"}}')
    assert (problem.prompt, problem.gold) == (f"Is it ${latex}$?", latex)


@pytest.mark.parametrize(
    "text",
    [
        "Two lines:\ne is one.\nu is another",
        "def f():\n\tan = 1\n\text = 2",
        "a\nequal b",
        "Which?\nd) $4\ne) $5",
        "d) 4$\ne) 5$",
        "She has $4\nnot $5, or $4\nu = $.50",
        "For $5:\neq1 = Eq(x, 5)\nmid-way",
    ],
)
def test_real_line_ends_and_tabs_stay(text, read):
    assert read({"question": text, "answer": 1})[0].prompt == text


@pytest.mark.parametrize(("name", "content"), [("a.tsv", "question\tanswer\nq\t2,5"), ("a.csv", 'q,answer\nx,"0,75"')])
def test_a_comma_that_may_be_decimal_is_refused(name, content, read):
    with pytest.raises(UserError, match=r":2 has the answer .*data\.decimal_comma"):
        read(content, name)
    assert read(content, name, decimal_comma=True)[0].gold in ("2.5", "0.75")


@pytest.mark.parametrize("last", ["1,Total,10", "Grand total:,,10", ',Sum,"1,000.50"'])
def test_a_spreadsheets_total_is_no_problem(last, read):
    problems = read(f"id,question,answer\n1,2+2?,4\n2,The total of 3 and 3?,6\n{last}\n", "a.csv")
    assert [problem.gold for problem in problems] == ["4", "6"]


@pytest.mark.parametrize(
    "columns",
    [
        {"choices": "A) 3 B) 4 C) 5", "answer": "B"},
        {"options": "a ) 3 , b ) 4 , c ) 5", "answer": "b"},
        {"choices": "3 | 4 | 5", "answer": "4"},
        {"choices": "['3', '4', '5']", "answer": 1},
        {"A": 3, "B": 4, "C": 5, "answer": "B"},
    ],
)
def test_choices_are_shown_however_they_are_held(columns, read):
    (problem,) = read({"question": "2+2?", **columns})
    assert "A. 3\nB. 4\nC. 5" in problem.prompt
    assert problem.gold == "B"


@pytest.mark.parametrize("choices", ["three four", "A. Vitamin B. B. Vitamin C.", "x; |x|; -x", "A) 1 C) 2"])
def test_choices_that_cannot_be_told_apart_are_refused(choices, read):
    with pytest.raises(UserError, match="cannot be told apart"):
        read({"question": "2+2?", "choices": choices, "answer": "A"})


@pytest.mark.parametrize(
    ("choices", "second"), [("A) 0 C. B) 50 C. C) 100 C.", "50 C."), ("A. Vitamin B.\nB. Vitamin C.", "Vitamin C.")]
)
def test_a_letter_inside_a_choice_is_no_mark(choices, second, read):
    assert f"\nB. {second}\n" in read({"question": "Which?", "choices": choices, "answer": "B"})[0].prompt


@pytest.mark.parametrize(
    ("question", "is_listed_there"),
    [
        ("It runs from town A to town B. It takes how long?", False),
        ("Ann is at A. Bo is at B. How far?", False),
        ("How long? (A) 3 (B) 4", True),
        ("How long?\nA. three\nB. four", True),
    ],
)
def test_choices_are_added_unless_the_question_has_them(question, is_listed_there, read):
    (problem,) = read({"question": question, "choices": ["3", "4"], "answer": "B"})
    assert (problem.prompt == question) == is_listed_there
    assert problem.gold == "B"


def test_a_gap_among_the_choices_is_refused_and_coefficients_are_no_choices(read):
    with pytest.raises(UserError, match="an empty choice"):
        read("question,A,B,C,D,answer\nWhich?,1,,2,3,C", "gap.csv")
    assert read("question,A,B,C,D,answer\nWhich?,1,2,3,,C", "short.csv")[0].gold == "C"
    (problem,) = read("question,a,b,c,answer\nSolve it.,1,-3,2,2", "coefficients.csv")
    assert (problem.prompt, problem.gold) == ("Solve it.", "2")


@pytest.mark.parametrize(
    ("row", "gold"),
    [
        ({"prompt": CHAT, "reward_model": {"ground_truth": '["6"]'}}, "6"),
        ({"prompt": json.dumps(CHAT), "reward_model": '{"ground_truth": "6"}'}, "6"),
        ({"messages": str(CHAT), "answer": "['6']"}, "6"),
        ({"prompt": CHAT, "answer": "[1, 2]"}, "[1, 2]"),
    ],
)
def test_json_inside_a_column_is_read_as_json(row, gold, read):
    (problem,) = read(row)
    assert (problem.prompt, problem.gold) == (CHAT, gold)


@pytest.mark.parametrize("answer", ["1}{", "\\frac{1}{2"])
def test_an_answer_that_could_never_be_paid_is_refused_or_dropped(answer, read):
    rows = [{"question": "q", "answer": 1}, {"question": "r", "answer": answer}]
    with pytest.raises(UserError, match="would never mark right"):
        read(rows)
    assert len(read(rows, drop_unanswered=True)) == 1


ROWS = st.fixed_dictionaries(
    {
        "question": st.sampled_from(["2+2?"] * 6 + ["", " ", None, "<image>?", "[{'role': 'assistant'}]"]),
        "answer": st.sampled_from(["4", "5", "17"] * 3 + ["x+1", "", None, "1}{", "\\boxed{}", '["1", "2"]']),
    },
    optional={
        "solution": st.sampled_from([None, "So \\boxed{4}.", "It is the sum of the two of them, as ever."]),
        "choices": st.sampled_from([None, ["4", "5"]]),
        "problem": st.sampled_from([None, "2+2?", "3+3?"]),
    },
)
ROLES = st.lists(st.sampled_from(["user"] * 4 + ["assistant", None]), max_size=3)
CHATS = st.builds(
    lambda roles, last, truth: {
        "prompt": [{"role": role, "content": last} for role in roles],
        "reward_model": {"ground_truth": truth},
    },
    ROLES,
    st.sampled_from(["a", "So \\boxed{4}.", None]),
    st.sampled_from(["4", "5", None]),
)


@given(st.lists(ROWS, min_size=1, max_size=3) | st.lists(CHATS, min_size=1, max_size=3), st.booleans())
def test_a_row_gets_the_same_verdict_in_a_large_file_as_in_a_small_one(tmp_path_factory, rows, as_parquet):
    good = {"question": "2+2?", "answer": "4"} if "answer" in rows[0] else {"prompt": CHAT, "answer": "6"}
    file = tmp_path_factory.mktemp("verdict") / ("rows.parquet" if as_parquet else "rows.jsonl")
    data = DataConfig(str(write(file, [good, good, *rows])), max_loaded_rows=1)

    def verdict(check):
        try:
            check()
        except UserError as error:
            return str(error)

    assert verdict(lambda: data.map(graded=True).check([])) == verdict(lambda: data.load(graded=True))


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_one_bad_row_among_many_stops_the_start(suffix, text, tmp_path):
    rows = [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(60_000)]
    rows[41_234]["answer"] = None
    with pytest.raises(UserError, match=rf"rows\{suffix}:41235 has no answer"):
        Problems(
            recipes.load(str(text), [f"data.train={write(tmp_path / f'rows{suffix}', rows)}", "reward.function=null"]),
            1,
        )


@pytest.mark.parametrize("most_loaded", [5, 500])
@pytest.mark.parametrize("key", ["data.eval", "eval.sets.other.data.eval"])
def test_rows_that_are_evaluated_on_are_left_out_of_training(most_loaded, key, text, tmp_path, caplog):
    rows = [{"question": f"Add {n}", "answer": n} for n in range(20)]
    held_out = write(tmp_path / "test.jsonl", [*rows[3:9], {"question": "add  11 ", "answer": 11}])
    settings = [f"data.train={write(tmp_path / 'train.parquet', rows)}", f"{key}={held_out}"]
    env = Problems(recipes.load(str(text), [*settings, f"data.max_loaded_rows={most_loaded}"]), 1)
    trained = {int(env._train[task][0].gold) for task in env.spec.train}
    assert trained == set(range(20)) - {*range(3, 9), 11}
    assert "of the 20 rows of data.train are also evaluated on" in caplog.text


def test_training_on_nothing_but_the_evaluation_is_refused_or_labelled(text, tmp_path, capsys):
    same_rows = f"data.eval={text.parent / 'train.jsonl'}"
    with pytest.raises(UserError, match=r"all 5 rows.*run\.allow=\[train_on_eval\]"):
        train(tmp_path, text, same_rows)
    train(tmp_path, text, same_rows, "run.allow=[train_on_eval]")
    assert "Held-out" not in capsys.readouterr().err


def test_evaluating_a_run_on_its_training_rows_says_so(text, tmp_path, capsys):
    train(tmp_path, text)
    evaluate(str(tmp_path), [f"data.eval={text.parent / 'train.jsonl'}"])
    assert json.loads(capsys.readouterr().out)["protocol"]["held_out"] is False


@pytest.mark.parametrize("limit", [11, 14])
def test_a_held_out_prompt_that_is_too_long_is_refused_or_named_in_the_report(limit, text, tmp_path):
    with pytest.raises(UserError, match=r"data\.eval: \d of 5 prompts are longer.*has 16 tokens"):
        train(tmp_path, text, f"data.max_prompt_tokens={limit}")
    train(tmp_path, text, f"data.max_prompt_tokens={limit}", "run.allow=[partial_eval]", "run.steps=0")
    assert "left out for their length" in (tmp_path / "eval/step_0.json").read_text()


def test_an_answer_with_its_minus_last_is_refused(read):
    with pytest.raises(UserError, match="would never mark right"):
        read("question,answer\n3-10?,7-", "ledger.csv")
