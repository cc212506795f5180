"""Training sets that are memory-mapped, and read a row at a time."""

import csv
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import train, write_rows
from triga import UserError
from triga.config import recipes
from triga_reasoning.data import DataConfig
from triga_reasoning.data.formats import cache, textfile
from triga_reasoning.env import problem_sets
from triga_reasoning.env.problems import Problems
from triga_reasoning.env.prompts import Prompts

ROWS = [{"question": f"{n} + 1?", "answer": str(n + 1), "data_source": "ab"[n % 2]} for n in range(3000)]
MAPPED = "data.max_loaded_rows=10"


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: sorted((tmp_path / "cache").rglob("*.arrow"))


def write(file, rows=ROWS):
    match file.suffix:
        case ".parquet":
            pq.write_table(pa.Table.from_pylist(rows), file)
        case ".arrow":
            table = pa.Table.from_pylist(rows)
            with pa.ipc.new_stream(str(file), table.schema) as writer:
                writer.write_table(table, max_chunksize=700)
        case ".jsonl":
            write_rows(file, rows)
        case ".json":
            file.write_text(json.dumps([row | {"id": "0" * 400} for row in rows], indent=1), "utf-16")
        case ".csv":
            with file.open("w", newline="", encoding="utf-8-sig") as stream:
                csv.writer(stream, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    return file


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".jsonl", ".json", ".csv"])
def test_a_mapped_row_is_the_problem_that_a_loaded_one_is(suffix, tmp_path):
    files = [str(write(tmp_path / f"easy{suffix}")), str(write(tmp_path / "hard.jsonl", ROWS[:2]))]
    data = DataConfig(files, max_loaded_rows=3001)
    mapped, loaded = data.map(graded=True), data.load(graded=True)["data.train"]
    for row in (0, 1023, 1024, 2999, 3000, 3001):
        assert mapped.read(row) == loaded[row] and mapped.origins[row] == (loaded[row].source, loaded[row].data_source)
    assert len(mapped) == 3002 and replace(data, max_loaded_rows=3002).map(graded=True) is None


def test_workers_share_one_copy_which_follows_its_file(tmp_path, copies, monkeypatch):
    data, written = DataConfig(str(write(tmp_path / "rows.parquet")), max_loaded_rows=10), []
    monkeypatch.setattr(cache, "_write", lambda *given, real=cache._write: written.append(real(*given)))
    with ThreadPoolExecutor(4) as workers:
        assert {len(each) for each in workers.map(lambda _: data.map(graded=True), range(4))} == {3000}
    write(tmp_path / "rows.parquet", ROWS[5:])
    assert data.map(graded=True).read(0).gold == "6" and len(written) == 2 and len(copies()) == 1


def test_a_mapped_set_trains_as_a_loaded_one_and_tokenises_only_what_it_draws(text, tmp_path, monkeypatch):
    settings = [
        f"data.train={write(tmp_path / 'rows.parquet')}",
        f"data.eval={write(tmp_path / 'test.jsonl', [row | {'question': row['question'] * 2} for row in ROWS[:3]])}",
    ]
    loaded, counts = train(tmp_path / "loaded", text, *settings), []
    monkeypatch.setattr(problem_sets, "_SAMPLED_ROWS", 20)
    monkeypatch.setattr(
        Prompts, "tokenize", lambda *given, real=Prompts.tokenize: counts.append(len(given[1])) or real(*given)
    )
    assert train(tmp_path / "mapped", text, *settings, MAPPED) == loaded and any(
        "task/a/success" in line for line in loaded
    )
    assert sum(counts) <= 21 + 3 + 4
    assert len(pickle.dumps(Problems(recipes.load(str(text), [*settings, MAPPED]), 1).spec)) < 2 * len(ROWS)


def test_a_row_that_cannot_be_used_gives_way_to_another_of_its_kind(text, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(problem_sets, "_SAMPLED_ROWS", 20)
    rows = [row | {"question": "?" * 99} if n % 3 == 1 else row for n, row in enumerate(ROWS)]
    rows[5] = rows[5] | {"question": "?" * 99}
    settings = [f"data.train={write(tmp_path / 'rows.jsonl', rows)}", MAPPED, "data.max_prompt_tokens=50"]
    drawn, again = (
        [Problems(recipes.load(str(text), settings), 1)._train[row][0] for row in (3, 4, 5)] for _ in range(2)
    )
    assert drawn == again and drawn[0].name == "rows.jsonl:4" and all(len(each.prompt) < 50 for each in drawn)
    assert [each.data_source for each in drawn] == ["b", "a", "b"]
    assert "are longer than data.max_prompt_tokens=50" in caplog.text


def test_a_mistake_in_every_row_shows_at_the_start_and_repeats_are_estimated(text, tmp_path, caplog):
    settings = [f"data.train={write(tmp_path / 'rows.parquet', ROWS[:30] * 100)}", MAPPED]
    with pytest.raises(UserError, match=r"rows.parquet:1 has no column for data.question_key=q"):
        Problems(recipes.load(str(text), [*settings, "data.question_key=q"]), 1)
    Problems(recipes.load(str(text), settings), 1)
    assert "its 3000 rows repeat about 30 distinct prompts" in caplog.text


values = st.recursive(
    st.none() | st.booleans() | st.floats(allow_nan=False) | st.text(max_size=30), st.lists, max_leaves=4
)


@given(st.lists(st.dictionaries(st.text(max_size=3), values, max_size=3), max_size=4), st.integers(1, 40), st.data())
def test_json_reads_the_same_in_pieces_of_any_size(tmp_path_factory, rows, piece, data):
    whole = json.dumps(rows, indent=data.draw(st.sampled_from([None, 1])))
    fault = data.draw(st.integers(0, len(whole)))
    file = tmp_path_factory.getbasetemp() / "pieces.json"

    def read(text, size):
        file.write_text(text)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(textfile, "_PIECE", size)
            try:
                return list(textfile.json_rows(str(file)))
            except UserError as error:
                return str(error)

    assert [row for _, row in read(whole, piece)] == rows
    for text in (whole, whole[:fault], f"{whole[:fault]}'{whole[fault:]}"):
        assert read(text, piece) == read(text, 10**6)
