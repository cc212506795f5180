import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triga_reasoning.grader import equal, final_answer, grade


@pytest.mark.parametrize(
    ("completion", "answer"),
    [
        ("so \\boxed{\\frac{1}{2}}.", "\\frac{1}{2}"),
        ("so \\boxed{\\{1\\}}", "\\{1\\}"),
        ("#### Step 1\nAdd them.\n#### Result\n\\boxed{8}", "8"),
        ("So \\boxed{8}.\n\n#### Check\n3 + 5 = 8", "8"),
        ("So \\boxed{8}.\n#### 6\nDone.", "6"),
        ("I get \\boxed{6}. No, I dropped a term: \\boxed{8}", "8"),
        ("\\boxed{8}, \\boxed{8.0}", "8.0"),
        ("<think>\\boxed{6}</think>\n#### 8", "8"),
        ("<think>\\boxed{8}", None),
        ("\\boxed{8} and then \\boxed{6", None),
        ("$\\boxed{6} \\text{ or } \\boxed{8}$", None),
        ("\\boxed{6}, \\boxed{8}, \\boxed{8}", None),
        ("It is 8.", None),
    ],
)
def test_the_final_answer(completion, answer):
    assert final_answer(completion) == answer


@pytest.mark.parametrize(
    ("answer", "gold", "expected"),
    [
        ("\\$4,500.00", "4500", True),
        ("\\frac58", "0.625", True),
        ("3\\tfrac{1}{4}", "13/4", True),
        ("1e-07", "0.0000001", True),
        ("n = 6", "6", True),
        ("9 \\text{ km}", "9", True),
        ("\\left( 1, \\sqrt2 \\right)", "(1,\\sqrt{2})", True),
        ("9 km", "9 cm", False),
        ("9 dozen", "9", False),
        ("9x", "9", False),
        ("9 x", "9", False),
        ("4,5", "45", False),
        ("4 5", "45", False),
        ("1/0", "2/0", False),
        ("0.6667", "2/3", False),
        ("10000000000000001", "10000000000000000", False),
    ],
)
def test_equality(answer, gold, expected):
    assert equal(answer, gold) == equal(gold, answer) == expected


@given(st.fractions(), st.fractions())
def test_fractions_are_equal_only_when_they_are(first, second):
    def typeset(value, scale):
        return f"\\frac{{{value.numerator * scale}}}{{{value.denominator * scale}}}"

    assert equal(typeset(first, 3), str(first))
    assert equal(typeset(first, 2), typeset(second, 1)) == (first == second)
    assert not equal(str(first + Fraction(1, 10**30)), str(first))


PIECES = [
    "\\boxed{",
    "}",
    "{",
    "\\frac",
    "####",
    "\n",
    "1",
    "0",
    ",",
    ".",
    "/",
    "e",
    "-",
    " ",
    "\\",
    "<think>",
    "^",
    "²",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=2), max_size=20).map("".join), st.booleans())
def test_any_text_gets_a_verdict(completion, whole):
    assert grade(completion, "987654321", whole=whole).correct is False


@pytest.mark.parametrize("piece", ["{", "\\boxed{", "\\boxed{1}", "####", "9^", "\\boxed{1}      x"])
def test_a_megabyte_gets_a_verdict(piece):
    assert not grade("\\boxed{" + piece * (2**20 // len(piece)) + "}", "7").correct


def test_no_false_positive_on_the_hard_cases(test_data):
    cases = [json.loads(line) for line in (test_data / "grader/cases.jsonl").read_text().splitlines()]
    wrong = [case for case in cases if grade(case["completion"], case["gold"]).correct != case["correct"]]
    assert all(case["correct"] for case in wrong) and len(wrong) <= 7


def test_agreement_with_gsm8k_labels(test_data):
    verdicts = []
    for row in map(json.loads, (test_data / "gsm8k/example_model_solutions.jsonl").read_text().splitlines()):
        gold = row["ground_truth"].rpartition("A:")[2].strip()
        for sample in (value for value in row.values() if isinstance(value, dict)):
            verdicts.append(grade(sample["solution"].replace("A:", "####"), gold).correct == sample["is_correct"])
    assert len(verdicts) == 5276 and sum(verdicts) / len(verdicts) > 0.995
