import asyncio
import itertools
import json
import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triga_reasoning.grader import Grader, Verdict, final_answer, grade
from triga_reasoning.grader.algebra import proves
from triga_reasoning.grader.equality import equal

ROOTS = ("\\boxed{\\sqrt{12}}", "2\\sqrt3")
TOWER = ("\\boxed{9^{9^{9^9}}}", "7")


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def groups():
    """Each answer in answers.txt, with others and whether they equal it."""
    for line in Path(__file__).with_name("answers.txt").read_text().splitlines():
        if not line.startswith("#"):
            gold, *rest = re.split(" (==|!=) ", line)
            yield gold, {answer: sign == "==" for sign, answer in zip(rest[::2], rest[1::2], strict=True)}


def graded(grader, cases):
    async def together():
        return await asyncio.gather(*(grader.grade(*case) for case in cases))

    return asyncio.run(together())


def workers(parent=None):
    children = psutil.Process(parent).children()
    return [child for child in children if child.status() != "zombie" and "grader.worker" in " ".join(child.cmdline())]


@pytest.fixture(scope="module")
def grader():
    grader = Grader(timeout_s=3, processes=1)
    yield grader
    asyncio.run(grader.close())
    assert not workers()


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
        ("\\boxed{8}<think>\\boxed{6}</think>", "8"),
        ("\\boxed{6}</think>So 8.", None),
        ("$x=\\boxed{6}$ or $x=\\boxed{8}$", None),
        ("\\boxed{6} apples or \\boxed{8} apples", None),
        ("It could be \\boxed{6}, but it might also be \\boxed{8}", None),
        ("\\boxed{6}. Or rather, \\boxed{8}", "8"),
        ("$\\boxed{8}$ (or maybe 6).", None),
        ("$\\boxed{0.5}$ or $\\frac{1}{2}$.", "0.5"),
        ("It is 8.", None),
    ],
)
def test_the_final_answer(completion, answer):
    assert final_answer(completion) == answer


@pytest.mark.parametrize(("gold", "answers"), list(groups()), ids=[gold for gold, _ in groups()])
def test_equality(gold, answers):
    assert {answer: equal(answer, gold, proves) for answer in answers} == answers
    assert {answer: equal(gold, answer, proves) for answer in answers} == answers


def arithmetic(rng, depth):
    """A random expression and its value."""
    if depth == 0:
        digit = rng.randint(1, 9)
        return rng.choice([(str(digit), Fraction(digit)), (f"0.{digit}", Fraction(digit, 10))])
    (a, x), (b, y) = arithmetic(rng, depth - 1), arithmetic(rng, rng.randrange(depth))
    forms = [(f"{a}+{b}", x + y), (f"{a}-({b})", x - y), (f"({a})({b})", x * y), (f"2({a})", 2 * x)]
    forms += [(f"({a})^2", x**2), (f"\\sqrt{{({a})^2}}", abs(x)), (f"({a})\\times({b})", x * y)]
    return rng.choice(forms + ([(f"\\frac{{{a}}}{{{b}}}", x / y), (f"({a})/({b})", x / y)] if y else []))


def test_random_arithmetic_equals_its_value_and_no_other():
    rng = random.Random(0)
    for text, value in (arithmetic(rng, 3) for _ in range(50)):
        assert equal(text, str(value), proves), text
        assert not equal(text, str(value + Fraction(1, 10**40)), proves), text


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


@pytest.mark.parametrize("piece", ["{", "\\boxed{", "\\boxed{1}", "####", "9^", "\\boxed{1}      x", "</think>"])
def test_a_megabyte_gets_a_verdict(piece):
    assert not grade("\\boxed{" + piece * (2**20 // len(piece)) + "}", "7").correct


def test_an_answer_is_never_compiled(monkeypatch):
    compiled, watching = [], True
    sys.addaudithook(lambda event, args: watching and event == "compile" and compiled.append(str(args[0])))
    monkeypatch.setattr("sympy.parsing.sympy_parser.eval_expr", lambda code, *_: compiled.append(f"parsed {code}"))
    forms = ["7351", "0.7351x", "x_{7351}", "\\sqrt[3]{7351}", "\\log_{7351}2", "\\sin(7351x)", "1e7351", "print(7351)"]
    for form in [*forms, "\\variable{7351}", "\\operatorname{zeros}(7351)", "__import__('math').sqrt(7351)"]:
        assert equal(f"2({form})", f"{form}+{form}", proves) == (form in forms[:6])
        assert not equal(f"y={form}+x", "y^2=x", proves)
    watching = False
    assert not [source for source in compiled if "7351" in source or source.startswith("parsed ")]


def test_unusable_golds():
    golds = ["5", "", "\\frac{1}{2", "x^2 ", "1}{2", "\\text{}", "(1,2]", ""]
    assert Grader().unusable(golds) == [1, 2, 4, 5, 7]


def test_a_late_worker_is_replaced(grader):
    start = time.monotonic()
    tower, chain, braces, roots = graded(
        grader, [TOWER, ("\\boxed{9^9^9^9}", "7"), ("\\boxed{" + "{" * 2**19 + "}" * 2**19 + "}", "7"), ROOTS]
    )
    assert tower == Verdict(False, "9^{9^{9^9}}", "timeout") and not chain.correct and not braces.correct
    assert roots == Verdict(True, "\\sqrt{12}", None)
    assert len(workers()) == 1 and time.monotonic() - start < 120


def test_a_worker_that_runs_out_of_memory_is_replaced():
    grader = Grader(timeout_s=60, memory_mb=8, processes=1)
    huge, roots = graded(grader, [("\\boxed{2^{10^{10}}}", "7"), ROOTS])
    asyncio.run(grader.close())
    assert huge == Verdict(False, "2^{10^{10}}", "error") and roots.correct


def test_any_thread_can_grade(grader):
    with ThreadPoolExecutor(3) as threads:
        verdicts = list(threads.map(lambda _: graded(grader, [ROOTS, (ROOTS[0], "3\\sqrt2")]), range(3)))
    assert verdicts == 3 * [[Verdict(True, "\\sqrt{12}"), Verdict(False, "\\sqrt{12}")]]


PARENT = r"""
import asyncio, sys, psutil
from triga_reasoning.grader import Grader

async def main():
    grader = Grader(timeout_s=600, processes=1)
    for answer in ("0.75", "3/5", "x", "7 or 8", "no idea"):
        await grader.grade(f"#### {answer}", "\\frac34")
    assert not (await grader.grade("1+1", "2", whole=True)).correct
    print("sympy" in sys.modules, len(psutil.Process().children()), flush=True)
    await grader.grade("#### 1+1", "2")
    tower = asyncio.create_task(grader.grade("#### 9^{9^{9^9}}", "2"))
    await asyncio.sleep(0.5)
    print("sympy" in sys.modules, tower.done(), flush=True)
    await tower

asyncio.run(main())
"""


def test_numbers_start_no_worker_and_a_busy_one_dies_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, text=True) as parent:
        try:
            assert [parent.stdout.readline() for _ in range(2)] == ["False 0\n", "False False\n"]
            [worker] = workers(parent.pid)
        finally:
            parent.kill()
    deadline = time.monotonic() + 30
    with suppress(psutil.NoSuchProcess):
        while worker.status() != "zombie":
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.mark.slow
def test_the_hard_cases(grader, test_data):
    cases = rows(test_data / "grader/cases.jsonl")
    verdicts = graded(grader, [(case["completion"], case["gold"]) for case in cases])
    assert [verdict.correct for verdict in verdicts] == [case["correct"] for case in cases]


def test_math500_solutions_are_correct(test_data):
    problems = rows(test_data / "math500/test.jsonl")
    assert sum(grade(problem["solution"], problem["answer"]).correct for problem in problems) == 500


def test_math500_answers_with_other_digits_differ(test_data):
    answers = sorted({problem["answer"] for problem in rows(test_data / "math500/test.jsonl")})
    pairs = random.Random(0).sample(list(itertools.combinations(answers, 2)), 2000)
    others = [pair for pair in pairs if re.findall(r"\d", pair[0]) != re.findall(r"\d", pair[1])]
    assert others and not [pair for pair in others if equal(*pair, proves)]


def test_agreement_with_gsm8k_labels(test_data):
    verdicts = []
    for row in rows(test_data / "gsm8k/example_model_solutions.jsonl"):
        gold = row["ground_truth"].rpartition("A:")[2].strip()
        for sample in (value for value in row.values() if isinstance(value, dict)):
            verdicts.append(grade(sample["solution"].replace("A:", "####"), gold).correct == sample["is_correct"])
    assert len(verdicts) == 5276 and sum(verdicts) / len(verdicts) > 0.995
