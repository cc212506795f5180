"""What a report says. The `release` suite also opens one in a browser."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common import train
from reports import HOSTILE, Parsed, make_hostile
from triga import cli, perf
from triga.results.folder import RunFolder
from triga.results.report import advice, charts, curves, page
from triga.results.report.runs import RunSummary
from triga.workers.runtime import Runtime


def test_a_run_writes_its_report_as_it_goes_and_model_text_stays_text(text, tmp_path, monkeypatch):
    seen, write = [], page.write
    monkeypatch.setattr(page, "write", lambda runs, path: seen.append(len(runs[0].lines)) or write(runs, path))
    monkeypatch.setattr("triga.runner.outputs._REPORT_SHARE", 1)
    lines = train(tmp_path, text, "run.eval_every=1")
    assert {1, 2, 3} == set(seen) and f"Step 2: {lines[2]['eval/success']:.1%}" in Parsed(tmp_path / "report.html").text
    make_hostile(tmp_path)
    report = Parsed(tmp_path / "report.html")
    assert not {"script", "img"} & set(report.tags) and report.text.count(HOSTILE) == 2 * 4 * 5
    assert report.tags.count("svg") >= 10 and "Wrong" in report.text


def test_runs_are_compared_and_a_failing_report_stops_no_run(robot, tmp_path, monkeypatch, capsys, caplog):
    train(tmp_path / "a", robot)
    with monkeypatch.context() as patch:
        patch.setattr(page, "write", lambda *_: 1 / 0)
        assert len(train(tmp_path / "b", robot, "optim.lr=0.5")) == 3 and caplog.text.count("could not be written") == 1
    monkeypatch.chdir(tmp_path)
    assert cli.main(["report", "a", "b"]) == 0 and capsys.readouterr().out == "comparison.html\n"
    assert re.search(
        r"Settings that differ.*optim.lr0.0010.5\s+Curves", Parsed(tmp_path / "comparison.html").text, re.DOTALL
    )
    assert cli.main(["report", "a", "absent"]) == cli.main(["report", "a", "--to", "a/config.yaml"]) == 2


@pytest.mark.parametrize(
    ("key", "values", "settings", "advised"),
    [
        ("flat_groups", [0.1, 0.2, 0.6, 0.9], {}, "rollout.group_size"),
        ("flat_groups", [0.9, 0.9, 0.6, 0.2], {}, None),
        ("cut_off", [0.5] * 4, {}, "rollout.max_new_tokens"),
        ("cut_off", [1.0] * 4, {"reward.answer": "whole"}, None),
        ("logprob_gap", [0.01, 0.01, 0.02, 0.04], {}, "trainer.precision"),
        ("logprob_gap", [0.01, 0.01, 0.02, 0.04], {"run.max_lag": 2}, "run.max_lag"),
        ("logprob_gap", [1e-7, 1e-7, 1e-6, 1e-6], {}, None),
        ("perf/engine_busy", [0.1] * 4, {"placement.name": "disaggregated"}, "placement.engine.*run.max_lag=1"),
        ("perf/engine_busy", [0.1] * 4, {"placement.name": "collocated"}, None),
        ("perf/engine_busy", [0.9, 0.9, 0.1, 0.1], {"placement.name": "disaggregated", "run.max_lag": 2}, None),
    ],
)
def test_each_warning_names_the_key_that_helps(key, values, settings, advised):
    said = list(advice.warnings(RunSummary("", None, settings, [{key: value} for value in values], [], [])))
    assert len(said) == bool(advised) and all(re.search(advised, warning) for warning in said)


@given(
    st.lists(st.floats(-1e30, 1e30, width=64).map(lambda x: round(x, 30)), min_size=1, max_size=30),
    st.sampled_from([1, 40]),
)
def test_every_point_lies_inside_its_chart(values, repeats):
    lines = [{"step": step, "reward": value} for step, value in enumerate(values * repeats)]
    drawn = charts.chart("", [curves.points([RunSummary("", None, {}, lines, [], [])], "reward")])
    points = [tuple(map(float, pair.split(","))) for pair in re.search(r'polyline points="(.*?)"', drawn)[1].split()]
    assert 0 < len(points) <= 300 and all(50 <= x <= 360 and 9 <= y <= 177 for x, y in points)


def test_each_step_has_its_perf_metrics_and_the_report_draws_them(text, tmp_path, monkeypatch):
    train(tmp_path / "cpu", text)
    on_a_gpu = iter(perf.Usage(("node", 1), count, 3 * 10**9, 1e9) for count in (0, 0, 5, 5, 5, 5))

    async def usage(runtime):
        return [next(on_a_gpu)], [next(on_a_gpu)]

    monkeypatch.setattr(Runtime, "usage", usage)
    train(tmp_path / "gpu", text)
    cpu, gpu = (RunFolder(tmp_path / name).metrics()[1:] for name in ("cpu", "gpu"))
    for line in cpu:
        assert line["perf/tokens_per_s"] == pytest.approx(line["tokens"] / line["time/step"], abs=0.01)
        assert line["perf/env_steps_per_s"] == pytest.approx(line["env_steps"] / line["time/step"], abs=0.01)
        assert (line["perf/mfu"], line["perf/peak_gpu_gb"], line["perf/compilations"]) == (None, 0, 0)
    assert [(line["perf/compilations"], line["perf/peak_gpu_gb"]) for line in gpu] == [(5, 3), (0, 3)]
    flops = gpu[0]["perf/mfu"] * gpu[0]["time/train"] * 1e9
    assert 1 < flops / (6 * 18_528 * gpu[0]["tokens"]) < 3  # The model has that many weights, and prompts add tokens.
    cpu, gpu = ((tmp_path / name / "report.html").read_text() for name in ("cpu", "gpu"))
    assert "Tokens a second" in cpu and "Peak GPU memory" not in cpu
    assert all(title in gpu for title in ("Peak GPU memory", "Model FLOPs utilisation", "New compiled graphs"))
