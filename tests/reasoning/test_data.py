"""Reading maths data, and `triga data`."""

import argparse
import base64
import csv
import io
import json
import subprocess
import sys
from dataclasses import replace
from decimal import Decimal
from fnmatch import fnmatch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from triga import UserError, pretrained
from triga.config import recipes
from triga_reasoning.cli.data import add_command
from triga_reasoning.data import DataConfig, answer_text, rows
from triga_reasoning.data.formats.textfile import json_rows

MESSAGES = [{"role": "user", "content": "2+2?"}]
CHOOSING = "2+2?\n\nA. 3\nB. 4\n\nAnswer with the letter of the right choice."
WORKED = "So \\boxed{4}."
ONE, TWO = b"\x89PNG one", b"\x89PNG two"
IMAGE = {"type": "image"}

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def write(path, content):
    """Bytes or text as they are, or rows in the format that the suffix names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(content), path)
    elif path.suffix == ".arrow":
        table = pa.Table.from_pylist(content)
        with pa.ipc.new_stream(str(path), table.schema) as stream:
            stream.write_table(table)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in content))
    return path


def read(source, graded=True, **keys):
    return DataConfig(str(source), **keys).load(graded=graded)["data.train"]


def pairs(source, **keys):
    return [(problem.prompt, problem.gold) for problem in read(source, **keys)]


def text(words):
    return {"type": "text", "text": words}


# Columns


@pytest.mark.parametrize(
    ("row", "prompt", "gold", "solution"),
    [
        ({"question": "2+2?", "answer": 4}, "2+2?", "4", None),
        ({"Question ": "2-2?", "ANSWER": 0.0}, "2-2?", "0", None),
        ({"Problem Text": "2+2?", "finalAnswer": ["4"]}, "2+2?", "4", None),
        ({"input": "2+2?", "label": "4"}, "2+2?", "4", None),
        ({"question": "2+2?", "input": "x", "answer": 4, "label": "easy"}, "2+2?", "4", None),
        ({"question": "2+2?", "answer": "Add.\n#### 4"}, "2+2?", "4", "Add.\n#### 4"),
        ({"problem": "2+2?", "solution": WORKED, "answer": "4"}, "2+2?", "4", WORKED),
        ({"problem": "2+2?", "solution": WORKED, "answer": ""}, "2+2?", "4", WORKED),
        ({"problem": "2+2?", "answer": "So \\boxed{5}.", "target": 4}, "2+2?", "4", None),
        ({"problem": "2+2?", "answer": "Add the two of them up.", "final_answer": 4}, "2+2?", "4", None),
        ({"problem": "2+2? ", "question": "2+2?", "answer": "4", "gold": "4.00"}, "2+2?", "4", None),
        (
            {"prompt": MESSAGES, "reward_model": {"ground_truth": "4"}, "question": "q", "answer": 5},
            MESSAGES,
            "4",
            None,
        ),
        ({"messages": [*MESSAGES, {"role": "assistant", "content": WORKED}]}, MESSAGES, "4", WORKED),
        ({"problem": "q", "messages": [*MESSAGES, {"role": "assistant", "content": WORKED}]}, "q", "4", WORKED),
        ({"problem": "2+2?", "choices": ["3", "4"], "answer": "4", "ground_truth": "B"}, CHOOSING, "B", None),
        ({"problem": "A. 3 B. 4", "choices": ["3", "4"], "answer": "B"}, "A. 3 B. 4", "B", None),
    ],
)
def test_row_layouts_in_every_format(row, prompt, gold, solution, tmp_path):
    table = io.StringIO()
    csv.writer(table).writerows([row, row.values()])
    files = {
        "a.parquet": [row],
        "a.arrow": [row],
        "array.json": json.dumps([row], indent=1),
        "object.json": json.dumps(row, indent=1),
        "wrapped.json": json.dumps({"version": 1, "data": [row]}),
        "windows.jsonl": f"\r\n{json.dumps(row)}\r\n{{}}\r\n".encode("utf-8-sig"),
        "wide.JSON": json.dumps(row).encode("utf-16"),
        "a.csv": table.getvalue(),
    }
    for name, content in files.items():
        (problem,) = read(write(tmp_path / name, content))
        assert (problem.prompt, problem.gold, problem.solution) == (prompt, gold, solution), name


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"question": "q", "answer": 1', "not valid JSON"),
        ('"text"', "not a JSON object"),
        ('{"text": "q", "answer": 1}', "no question.*text, answer.*data.question_key"),
        ('{"question": "q", "answer": " ", "label": "easy"}', "no answer in the column answer"),
        ('{"question": "q", "answer": NaN}', "no answer"),
        ('{"question": "q", "solution": "Add the two of them up to get 4."}', "only a solution"),
        ('{"question": "q", "problem": "p", "answer": 1}', "data.question_key=question or data.question_key=problem"),
        ('{"question": "q", "answer": 1, "Answer": 2}', "data.answer_key=answer or data.answer_key=Answer"),
        ('{"question": "q", "label": 1, "solution": "#### 2"}', "data.answer_key=label or data.answer_key=solution"),
        ('{"messages": [{"role": "assistant", "content": "1"}], "answer": 1}', "no message for the assistant"),
        ('{"messages": [{"from": "human"}], "answer": 1}', "without a role"),
        ('{"messages": [{"role": "user", "content": [{"type": "video"}]}], "answer": 1}', "neither text nor an image"),
        ('{"question": "\\ud83d", "answer": 1}', "half of a character"),
        ('{"question": "<image>q", "figure": "a.png", "answer": 1}', "1 <image> in its question, but 0 images"),
        ('{"question": "q", "image": "gone.png", "answer": 1}', r"gone\.png, which cannot be read"),
        ('{"question": "q", "image": "data:image;base64,!", "answer": 1}', "not valid base64"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(line, message, tmp_path):
    good = '{"question": "q", "answer": 1}'
    for name, content in {
        "rows.jsonl": f"{good}\n\n{line}\n{good}",
        "rows.json": f"[\n{good},\n{line},\n{good}]",
    }.items():
        with pytest.raises(UserError, match=rf"{name}:3 .*{message}"):
            read(write(tmp_path / name, content))


def test_solutions_that_box_no_single_answer_are_counted_and_dropped(tmp_path, caplog):
    solutions = ["It is $\\boxed 2$.", "It is $\\boxed{}$.", "$\\boxed{1}$ or $\\boxed{2}$"]
    assert pairs(write(tmp_path / "a.jsonl", [{"problem": "q", "solution": one} for one in solutions])) == [("q", "2")]
    assert "dropped 2 of 3 rows" in caplog.text and "a.jsonl:2" in caplog.text


def test_keys_choose_columns(tmp_path):
    file = write(tmp_path / "a.jsonl", [{"problem": "p", "question": "q", "ground_truth": 1, "more": {"key": 2}}])
    (problem,) = read(file, question_key="Problem", answer_key="more.key")
    assert (problem.prompt, problem.gold, problem.ground_truth) == ("p", "2", "2")
    with pytest.raises(UserError, match=r"no column for data\.question_key=text"):
        read(file, question_key="text")


def test_only_graded_rows_need_an_answer(tmp_path):
    (problem,) = read(write(tmp_path / "a.csv", "Question\nWhy?\n"), graded=False)
    assert (problem.name, problem.gold, problem.extra_info) == ("a.csv:2", "", {"Question": "Why?"})


def test_a_row_may_be_large_up_to_the_limit(tmp_path, monkeypatch):
    file = write(tmp_path / "a.csv", f"question,answer\n{'x' * 2**20},1\n")
    assert len(read(file)[0].prompt) == 2**20
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 2**20)
    with pytest.raises(UserError, match=r"a\.csv:2 .*a row may hold 1 MiB"):
        read(file)


def test_numbers_are_written_out(tmp_path):
    values = ["\uff11\uff10\uff10", 18.0, 1e-7, 1e21, Decimal("2.50"), True, float("inf")]
    assert list(map(answer_text, values)) == ["100", "18", "0.0000001", str(10**21), "2.5", None, None]
    pq.write_table(pa.table({"question": ["q"], "answer": pa.array([0.1], pa.float32())}), tmp_path / "a.parquet")
    assert pairs(tmp_path / "a.parquet") == [("q", "0.1")]


# Formats


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'Problems\n\nid,Question,Answer\n1,"a, b",1\n,,\n2,c,2.5\n'),
        ("a.csv", "sep=;\r\nquestion;answer;\r\na, b;1;\r\nc;2.50E+00;\r\n".encode("utf-8-sig")),
        ("a.csv", 'answer, question\r1, "a, b",\r2.5, c,\r'),
        ("a.csv", '\ufeffquestion,answer\n"a, b",1\n\ufeffquestion,answer\nc,2.5\n'),
        ("a.txt", "question\tanswer\r\na, b\t1\r\nc\t2.5".encode("utf-16")),
        ("a.json", '{"question": ["a, b", "c"], "answer": [1, 2.5]}'),
        ("a.json", '{"question": {"0": "a, b", "1": "c"}, "answer": {"0": 1.0, "1": 2.5}}'),
        ("a.json", '[{"question": "a, b", "answer": 1}, {"question": "c", "answer": 2.5},]'),
    ],
)
def test_files_as_programs_and_people_write_them(name, content, tmp_path):
    problems = read(write(tmp_path / name, content))
    assert [(problem.prompt, problem.gold) for problem in problems] == [("a, b", "1"), ("c", "2.5")]
    assert problems[0].name != problems[1].name


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'Title\nquestion,answer\n"a\nb",1\nc,#DIV/0!\n', ":5 has no answer"),
        ("a.csv", "question,answer,note\na,1,\nIs 1,000 even?,yes,\n", ":3 has 4 cells under 3 names"),
        ("a.csv", 'question,answer\n"a,1\nb,2\n', ':2 has a stray "'),
        ("a.csv", "question,answer,answer\na,1,1\nb,1,2\n", ":3 has different values in two columns"),
        ("a.csv", "question;answer\na;2,5\n", ":2 has the answer 2,5.*data.decimal_comma"),
        ("a.csv", "2+2?,4\n", ":1 is not a header"),
        ("a.csv", "question,answer\né,1\n".encode("latin-1"), ":2 is not UTF-8"),
        ("a.csv", "question,answer\n", " has no rows"),
        ("a.tsv", "", " has no rows"),
        ("a.json", '[\n{"question": "q", "answer": 1},', ":2 .*ends before its array"),
        ("a.parquet", "text", " cannot be read as parquet"),
        ("a.xlsx", "", " is not a .*csv"),
    ],
)
def test_a_bad_file_says_where_and_why(name, content, message, tmp_path):
    with pytest.raises(UserError, match=name + message):
        read(write(tmp_path / name, content))


def test_decimal_commas_are_the_users_choice(tmp_path):
    file = write(tmp_path / "a.csv", "question;answer\na;1.234,5\nb;(1,2)\n")
    assert pairs(file, decimal_comma=True) == [("a", "1234.5"), ("b", "(1,2)")]
    assert pairs(file, decimal_comma=False) == [("a", "1.234,5"), ("b", "(1,2)")]
    assert pairs(write(file, "question;answer\na;-2,1\nb;1.25\n")) == [("a", "-2,1"), ("b", "1.25")]


def test_plain_tsv_keeps_its_quotes(tmp_path):
    assert pairs(write(tmp_path / "a.tsv", 'question\tanswer\n"Two" plus 2?\t4\n')) == [('"Two" plus 2?', "4")]


questions = st.text("ab ,;|\t\n\"'\\{}[]é数\u2028").map(lambda inside: f"<{inside}>")
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])
line_ends = st.sampled_from(["\n", "\r\n", "\r"])


@seeded
@given(st.lists(st.tuples(questions, st.integers()), min_size=1), st.sampled_from(",;\t"), encodings, line_ends)
def test_any_table_is_read_back(tmp_path_factory, cells, separator, encoding, line_end):
    table = io.StringIO()
    csv.writer(table, delimiter=separator, lineterminator="\n").writerows(
        [["A title"], [], ["Problem", "Answer"], *cells]
    )
    file = write(tmp_path_factory.getbasetemp() / "any.csv", table.getvalue().replace("\n", line_end).encode(encoding))
    assert pairs(file) == [(question, str(answer)) for question, answer in cells]


@seeded
@given(st.lists(st.dictionaries(questions, questions, max_size=2)), st.booleans(), encodings, line_ends)
def test_any_json_rows_are_read_back_with_their_lines(tmp_path_factory, objects, array, encoding, line_end):
    lines = [json.dumps(row, ensure_ascii=False) for row in objects]
    content = "[\n" + ",\n".join(lines) + "]" if array else "\n" + "\n".join(lines)
    file = write(tmp_path_factory.getbasetemp() / "any.json", content.replace("\n", line_end).encode(encoding))
    assert list(json_rows(str(file))) == list(enumerate(objects, 2))


@seeded
@given(st.sampled_from(["csv", "tsv", "json"]), st.lists(st.sampled_from([*'{}[]",;:\t\n\0 1', "question", "answer"])))
def test_any_text_gives_problems_or_names_its_file(tmp_path_factory, suffix, pieces):
    start = '{"question": "q", "answer": ' if suffix == "json" else "question,answer\n"
    file = write(tmp_path_factory.getbasetemp() / f"noise.{suffix}", start + "".join(pieces))
    try:
        assert all(problem.prompt and problem.gold for problem in read(file))
    except UserError as error:
        assert str(error).startswith(str(file))


# Images


def inline(image):
    url = "data:image;base64," + base64.b64encode(image).decode()
    return {"type": "image_url", "image_url": url, "text": None}


@pytest.mark.parametrize(
    ("row", "content"),
    [
        (
            {"problem": "<image>Is it<image>?", "images": [{"bytes": ONE, "path": None}, {"bytes": TWO, "path": "x"}]},
            [IMAGE, text("Is it"), IMAGE, text("?\n\nBox it.")],
        ),
        ({"problem": "Is it?", "images": ["in/one.png", "in/two.png"]}, [IMAGE, IMAGE, text("Is it?\n\nBox it.")]),
        (
            {"prompt": [{"role": "user", "content": "Is<image><image>"}], "images": [{"bytes": ONE}, {"bytes": TWO}]},
            [text("Is"), IMAGE, IMAGE],
        ),
        (
            {"messages": [{"role": "user", "content": [inline(ONE), text("Is it"), inline(TWO)]}]},
            [IMAGE, text("Is it"), IMAGE],
        ),
    ],
)
def test_images_keep_their_places(row, content, tmp_path):
    write(tmp_path / "in/one.png", ONE)
    write(tmp_path / "in/two.png", TWO)
    (problem,) = read(write(tmp_path / "a.parquet", [row | {"answer": "4"}]))
    assert problem.images == (ONE, TWO)
    assert problem.messages("Box it.") == [{"role": "user", "content": content}]


def test_an_image_folder(tmp_path):
    write(tmp_path / "train/one.png", ONE)
    write(tmp_path / "train/metadata.csv", "file_name,question,answer\none.png,q,1\n")
    assert [problem.images for problem in read(tmp_path)] == [(ONE,)]


# Folders and hubs


def dataset(folder, files):
    """Each data file holds one problem, whose question is the file's name."""
    for name in files.split():
        is_data = not name.endswith(("state.json", "_info.json", "_dict.json", ".py"))
        write(folder / name, [{"question": name, "answer": "1"}] if is_data else "{ not data")
    return folder


def chosen(train, **keys):
    loaded = DataConfig(train, **keys).load(graded=True)
    return [" ".join(problem.prompt for problem in problems) for problems in loaded.values()]


GSM8K = " ".join(
    f"{name}/{split}-00000-of-00001.parquet" for name in ("main", "socratic") for split in ("train", "test")
)


@pytest.mark.parametrize(
    ("train", "test", "others", "choice"),
    [
        ("train.jsonl", "test.jsonl", "train_socratic.jsonl test_socratic.jsonl samples.jsonl train.json", ""),
        ("train_socratic.jsonl", "test_socratic.jsonl", "train.jsonl test.jsonl", ":socratic"),
        ("main/train-00000-of-00001.parquet", "main/test-00000-of-00001.parquet", GSM8K, ""),
        ("socratic/test-00000-of-00001.parquet", "", GSM8K, ":socratic/test"),
        ("data/train-0-of-2-ab12.parquet data/train-1-of-2-cd34.parquet", "data/val.parquet", "math.py", ""),
        ("train/algebra/2.json train/algebra/10.json train/geometry/1.json", "test/algebra/1.json", "", ""),
        ("algebra/1.json geometry/1.json", "", ".cache/1.json", ""),
        ("a/train.jsonl b/train.jsonl", "b/test.jsonl", "", ":all"),
        ("train/data-0-of-1.arrow", "test/data-0-of-1.arrow", "dataset_dict.json train/state.json", ""),
        ("data-00000-of-00001.arrow", "", "state.json dataset_info.json cache-12ab.arrow", ""),
    ],
)
def test_a_folder_stands_for_its_splits(train, test, others, choice, tmp_path):
    assert chosen(f"{dataset(tmp_path, f'{train} {test} {others}')}{choice}") == [train, test][: 1 + bool(test)]


def test_a_readme_declares_subsets(tmp_path):
    front = """---
configs:
- config_name: easy
  data_files: [{split: train, path: "x/a-*"}, {split: test, path: [x/b.jsonl]}]
- {config_name: hard, default: true, data_files: "*.jsonl"}
---
"""
    write(dataset(tmp_path, "x/a-1.jsonl x/b.jsonl c.jsonl") / "README.md", front)
    assert chosen(str(tmp_path)) == ["c.jsonl"]
    assert chosen(f"{tmp_path}:easy") == ["x/a-1.jsonl", "x/b.jsonl"]


def test_a_lone_test_split_is_trained_on_only_by_name_and_is_not_held_out(tmp_path):
    with pytest.raises(UserError, match="has only a test split"):
        chosen(str(dataset(tmp_path, "test.jsonl")))
    assert chosen(f"{tmp_path}:test") == ["test.jsonl"]


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        ("a/train.jsonl b/train.jsonl", "", "has the subsets a, b. Choose as in"),
        (GSM8K, ":socrates", "Did you mean socratic?"),
        ("a/train.jsonl b/test.jsonl", ":a/test", "has no test split, but train"),
        ("mine.jsonl test.jsonl", "", "has no train split"),
        ("math.py", "", "neither runs a dataset's script"),
        ("train.jsonl", "/trian.jsonl", "train.jsonl?"),
        ("train.jsonl", "/train.jsonl:test", "a file has no subsets"),
    ],
)
def test_faults_show_before_any_row_is_read(files, suffix, message, tmp_path):
    (fault,) = DataConfig(f"{dataset(tmp_path, files)}{suffix}").validate()
    assert fault.startswith("data.train=") and message in fault


@pytest.mark.parametrize("name", ["owner/sums", "modelscope:owner/sums"])
def test_a_hubs_dataset_is_fetched_once_and_without_its_script(name, tmp_path, monkeypatch):
    calls = []

    def fetch(key, path, patterns, *, kind, allow):
        calls.append((key, path, kind))
        files = [file for file in [*GSM8K.split(), "sums.py"] if any(fnmatch(file, pattern) for pattern in patterns)]
        return dataset(tmp_path, " ".join(files))

    monkeypatch.setattr(pretrained, "fetch", fetch)
    assert not list(DataConfig(name).validate()) and not calls
    assert chosen(f"{name}:socratic") == GSM8K.split()[2:]
    assert calls == [("data.train", name, "dataset")] and not (tmp_path / "sums.py").exists()


def test_a_recipe_takes_several_sources(tmp_path):
    a, b = dataset(tmp_path / "a", "train.jsonl test.jsonl"), dataset(tmp_path / "b", "train.jsonl")
    config = recipes.load("math_grpo", ["policy.path=a/model", f"data.train=[{a},{b}:train]"])
    data = recipes.load(str(write(tmp_path / "stored.yaml", recipes.dump(config)))).data
    assert data.paths() == {"data.train[0]": str(a), "data.train[1]": str(b)}
    names = {key: [problem.name for problem in problems] for key, problems in data.load(graded=True).items()}
    assert names == {"data.train": ["[0]train.jsonl:1", "[1]train.jsonl:1"], "data.eval": ["[0]test.jsonl:1"]}
    assert chosen(str(b), eval=[str(a), str(b)]) == ["train.jsonl", "test.jsonl train.jsonl"]
    assert chosen(str(a), eval=[]) == ["train.jsonl"]


def test_generated_held_out_pairs_are_never_trained_on_in_either_order():
    seen, held = (read(f"generated:min/{split}") for split in ("train", "test"))
    assert not {frozenset(p.extra_info["numbers"]) for p in seen} & {frozenset(p.extra_info["numbers"]) for p in held}
    assert len(held) == 200 and sum(p.gold == str(p.extra_info["numbers"][0]) for p in held) == 100


# The command


def triga_data(*arguments):
    commands = argparse.ArgumentParser().add_subparsers()
    add_command(commands)
    parsed = vars(commands.choices["data"].parse_intermixed_args(list(map(str, arguments))))
    parsed.pop("run")(**parsed)


def as_written(problems):
    return [
        replace(problem, name="", reply=None, prompt=problem.messages(DataConfig.instruction)) for problem in problems
    ]


def test_the_command_prints_what_training_reads(tmp_path, capsys):
    file = write(tmp_path / "a.jsonl", [{"question": "2+2?", "sum": 4}, {"prompt": MESSAGES, "sum": WORKED}])
    triga_data(file, "data.answer_key=sum", "data.instruction=Box it.")
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"messages": [{"role": "user", "content": "2+2?\n\nBox it."}], "answer": "4"},
        {"messages": MESSAGES, "answer": "4"},
    ]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.chat=true", r"a\.jsonl:2 has no answer"),
        ("data.anser_key=sum", "Did you mean data.answer_key"),
        ("data.instruction=a,b", "Quote it"),
        ("data.train=b.jsonl", "SOURCE is data.train"),
    ],
)
def test_the_command_prints_nothing_after_a_mistake(setting, message, tmp_path, capsys):
    with pytest.raises(UserError, match=message):
        triga_data(write(tmp_path / "a.jsonl", [{"question": "q", "answer": 1}, {"question": "q"}]), setting)
    assert not capsys.readouterr().out


def test_parquet_keeps_unlike_rows_and_is_never_overwritten(tmp_path):
    write(tmp_path / "in/one.png", ONE)
    unlike = [
        {"question": "Is <image> 4?", "image": "one.png", "answer": 4, "solution": WORKED},
        {"prompt": [MESSAGES[0] | {"name": "me"}], "ground_truth": {"tests": [1]}, "data_source": "mine"},
        {"prompt": MESSAGES, "reward_model": {"ground_truth": WORKED}, "extra_info": {}},
    ]
    write(tmp_path / "in/train.jsonl", unlike)
    write(tmp_path / "in/test.jsonl", unlike[2:])
    triga_data(tmp_path / "in", "--to", tmp_path / "out", "reward.function=mine.py:score")
    with pytest.raises(UserError, match="is there already"):
        triga_data(tmp_path / "in/test.jsonl", "--to", tmp_path / "out")
    before, after = (DataConfig(str(tmp_path / name)).load(graded=False) for name in ("in", "out"))
    assert list(map(as_written, after.values())) == list(map(as_written, before.values()))


@pytest.mark.parametrize(
    ("source", "count", "first", "images"),
    [
        ("gsm8k:test", 1319, "18", 0),
        ("verl_parquet/gsm8k_test.parquet", 1319, "18", 0),
        ("math500/test.jsonl", 500, "\\left( 3, \\frac{\\pi}{2} \\right)", 0),
        ("geometry3k", 10, "D", 1),
    ],
)
def test_public_sets_are_read_whole_and_written_in_verls_schema(test_data, source, count, first, images, tmp_path):
    problems = read(test_data / source)
    assert (len(problems), problems[0].gold, {len(problem.images) for problem in problems}) == (count, first, {images})
    triga_data(test_data / source, "--to", tmp_path)
    assert as_written(read(tmp_path)) == as_written(problems)
    row = pq.read_table(tmp_path / "train.parquet").slice(0, 1).to_pylist()[0]
    assert row["reward_model"] == {"style": "rule", "ground_truth": first} and isinstance(row["extra_info"], dict)


def test_importing_is_light():
    code = "import sys, triga_reasoning.cli.data; print(sorted({'torch', 'pyarrow'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
