"""Triga deletes or replaces only the files that it wrote, in the run that the user meant."""

import errno
import os
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from arena import ARENA
from common import ROOT, contents, train
from triga import UserError, cli
from triga.results import claims
from triga.results.folder import RunFolder, new_path
from triga_envs.adapters import demonstrations
from triga_envs.adapters.demonstrations import lerobot_writer
from triga_envs.host.trajectory import Trajectory


def triga(*arguments):
    return cli.main(list(map(str, arguments)))


def plant(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"mine, in {path.name}")
    return path


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("copy", ["variant.yaml", "a/variant.yaml", "elsewhere/config.yaml"])
def test_a_copied_config_starts_a_run_of_its_own(copy, robot):
    train(Path("a"), robot)
    plant(Path(copy)).write_text(Path("a/config.yaml").read_text().replace("  steps: 2", "  steps: 3"))
    before = contents(Path("a"))
    assert triga("train", copy, "run.keep_checkpoints=1") == 0
    assert contents(Path("a")) == before
    assert [RunFolder(path).latest() for path in Path("runs").iterdir()] == [3]


@pytest.mark.parametrize("version", [1, 2])
def test_a_recipe_that_names_a_runs_folder_does_not_select_that_run(version, capsys):
    shutil.copytree(ROOT / f"tests/stored/format_{version}/robot/run", "run")
    shutil.copy("run/config.yaml", "variant.yaml")
    before = contents(Path("run"))
    assert triga("train", "variant.yaml", "run.steps=4") == 2
    assert "triga train run/config.yaml" in capsys.readouterr().err
    assert contents(Path("run")) == before


def test_only_the_file_that_a_run_began_from_resumes_it_by_naming_its_folder(robot):
    for name in ("first.yaml", "second.yaml"):
        Path(name).write_text(robot.read_text().replace("run: {", "run: {dir: a, "))
    assert triga("train", "first.yaml") == 0
    assert triga("train", "second.yaml", "run.steps=4") == 2
    assert triga("train", "first.yaml", "run.steps=3") == 0
    assert RunFolder(Path("a")).latest() == 3


@pytest.mark.parametrize("command", ["eval", "serve"])
def test_a_runs_config_is_not_taken_for_its_weights(command, robot, capsys):
    train(Path("a"), robot)
    assert triga(command, "a/config.yaml") == 2
    assert "Name the run: a" in capsys.readouterr().err


@pytest.mark.parametrize("inside", ["export", "notes.txt", "mine.safetensors"])
def test_a_checkpoint_that_holds_something_of_the_users_is_not_pruned(inside, robot):
    train(Path("a"), robot, "run.keep_checkpoints=1")
    own = Path("a/checkpoints/step_2", inside)
    assert triga("export", "a", "--to", own) == 0 if inside == "export" else plant(own)
    before = contents(own.parent)
    train(Path("a"), robot, "run.steps=4")
    assert contents(own.parent) == before
    assert RunFolder(Path("a")).saved_steps() == [2, 4]


def test_an_earlier_formats_checkpoint_is_pruned_like_any_other():
    shutil.copytree(ROOT / "tests/stored/format_2/sac/run", "run")
    assert triga("train", "run/config.yaml", "run.steps=3", "run.keep_checkpoints=1") == 0
    assert RunFolder(Path("run")).saved_steps() == [3]


def test_reports_go_beside_the_users_pages_and_over_their_own(robot, capsys):
    pages = [plant(Path(name)) for name in ("sweep/report.html", "comparison.html", "paper.html")]
    assert triga("train", robot, "-m", "run.seed=0,1", "run.dir=sweep", "run.steps=1") == 0
    for _ in range(2):
        assert triga("report", "sweep/0", "sweep/1") == 0
    assert triga("report", "sweep", "--to", "paper.html") == 2
    assert [page.read_text() for page in pages] == [f"mine, in {page.name}" for page in pages]
    assert sorted(map(str, [*Path().glob("*_*.html"), *Path("sweep").glob("*_*.html")])) == [
        "comparison_2.html",
        "sweep/report_2.html",
    ]


@pytest.mark.parametrize("name", ["eval/step_0.json", "episodes/step_0/episode_0.mp4"])
def test_evaluating_a_recipe_replaces_nothing_of_the_users(name, robot):
    plant(Path("out", name))
    before = contents(Path("out"))
    assert triga("eval", robot, "run.dir=out") == 2
    assert contents(Path("out")) == before


def test_evaluating_a_recipe_replaces_only_the_result_of_the_same_command(robot):
    assert triga("eval", robot, "run.dir=out") == triga("eval", robot, "run.dir=out") == 0
    assert triga("eval", robot, "run.dir=out", "policy.width=8") == 2


def test_a_users_export_in_the_place_of_a_branchs_own_is_kept(robot):
    train(Path("a"), robot)
    assert triga("export", "a", "--to", "b/init_from", "--step", 1) == 0
    before = contents(Path("b"))
    assert triga("train", robot, "run.dir=b", "run.init_from=a") == 2
    assert contents(Path("b")) == before


@pytest.mark.parametrize("command", [["export", "a"], ["record", *ARENA, "--expert"]], ids=["export", "record"])
def test_a_second_command_leaves_the_first_ones_work_alone(command, robot, capsys):
    train(Path("a"), robot)
    with claims.new_folder(Path("out")) as partial:
        plant(partial / "half")
        assert triga(*command, "--to", "out") == 2
    assert "another process" in capsys.readouterr().err
    assert os.listdir("out") == ["half"]  # noqa: PTH208


def test_what_a_killed_recording_left_is_set_aside():
    plant(Path(".out.triga_partial/data/episode.parquet"))
    assert triga("record", *ARENA, "--expert", "--episodes", 1, "--to", "out") == 0
    assert len(list(Path().glob("out.unfinished_*/data/episode.parquet"))) == 1


@pytest.mark.parametrize(("owner", "name"), [(lerobot_writer, "_write_table"), (Trajectory, "write")])
def test_a_full_disk_costs_a_recording_none_of_its_finished_episodes(owner, name, monkeypatch, capsys):
    write, calls = getattr(owner, name), []

    def fill_up(*arguments):
        calls.append(name)
        if len(calls) == 4:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(*arguments)

    monkeypatch.setattr(owner, name, fill_up)
    assert triga("record", *ARENA, "env.num_envs=1", "--expert", "--episodes", 9, "--to", "out") == 1
    assert "Free some space" in capsys.readouterr().err
    assert demonstrations.read(str(Path("out").resolve()), ()).lengths == [4] * 3


def test_runs_that_start_in_one_second_get_folders_of_their_own():
    assert len({new_path("recipe") for _ in range(50)}) == 50


PLACES = st.sampled_from(["a", "b", "a/inner"])
USERS_FILES = st.sampled_from(
    ["notes.txt", "report.html", "comparison.html", "eval/step_0.json", "init_from/triga.json", "checkpoints/step_1/x"]
)
COMMANDS = st.sampled_from(["train", "resume", "copy", "eval", "eval recipe", "export", "record", "report", "plant"])


@pytest.mark.slow
@settings(max_examples=12, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(COMMANDS, PLACES, PLACES, USERS_FILES), min_size=6, max_size=12))
def test_no_sequence_of_commands_costs_a_users_file_or_a_checkpoint_that_was_asked_for(robot, tmp_path_factory, steps):
    with chdir(tmp_path_factory.mktemp("sequence")):
        planted = [plant(Path("comparison.html"))]
        train(Path("a"), robot, "run.keep_checkpoints=100", "run.steps=1")
        for command, place, other, name in steps:
            saved = list(Path().glob("**/checkpoints/*/*.safetensors"))
            more = f"run.steps={(RunFolder(Path(place)).latest() or 0) + 10}"
            if command == "plant" and not Path(place, name).exists():
                planted.append(plant(Path(place, name)))
            if command == "copy" and Path(place, "config.yaml").exists():
                shutil.copy(Path(place, "config.yaml"), "variant.yaml")
            arguments = {
                "train": ["train", robot, f"run.dir={place}", "run.keep_checkpoints=100", "run.steps=1"],
                "resume": ["train", robot, f"run.dir={place}", more] if RunFolder(Path(place)).is_run() else [],
                "copy": ["train", "variant.yaml", "run.keep_checkpoints=1", "run.steps=2", "run.save_every=0"],
                "eval": ["eval", place],
                "eval recipe": ["eval", robot, f"run.dir={place}"],
                "export": ["export", place, "--to", Path(other, name).parent],
                "record": ["record", *ARENA, "--expert", "--episodes", 1, "--to", Path(other, name).parent],
                "report": ["report", *{place, other}],
            }.get(command)
            assert not arguments or triga(*arguments) in (0, 2)
            assert [path.read_text() for path in planted] == [f"mine, in {path.name}" for path in planted]
            assert [path for path in saved if not path.exists()] == []


def test_a_folder_that_is_claimed_refuses_a_second_claim_and_keeps_the_first():
    with claims.claim(Path("a"), "a"):
        with pytest.raises(UserError, match="another process"), claims.claim(Path("a"), "a"):
            pass
        assert Path("a").is_dir()
