"""However a run ends, its finished steps are saved, and nothing that only displays can end it."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import forked
from common import ROOT, metrics, same, train, triga, weights
from forked import FAULTY, Forked, faulty
from triga import RunError, UserError, cli
from triga.cli import deploy
from triga.cli.evaluate import evaluate as evaluate_command
from triga.results.folder import RunFolder
from triga.results.report import page
from triga.runner import evaluation
from triga.training import store
from triga.training.base_trainer import BaseTrainer
from triga_envs.errors import Fault

ENDLESS = ["run.steps=100000", "run.save_every=0", "run.eval_every=0"]
REACH = ["gymnasium_ppo_mlp", f"env.id={ROOT}/examples/own_env.py:Reach", "smoke=true", "env.processes=1"]


def last_step(folder):
    return metrics(folder)[-1]["step"]


def faults(where, **plan):
    """`at_20="raise"` strikes the 20th call, and `from_20` every call from there."""
    plan = {key[3:] if key.startswith("at_") else f"{key[5:]}-": fault for key, fault in plan.items()}
    return {"FAULTS": json.dumps(plan), "FAULTS_IN": where}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR2"])
def test_a_signal_saves_although_the_pipe_died_first(name, robot, tmp_path):
    with Forked("train", robot, *ENDLESS, f"run.dir={tmp_path}") as job:
        assert job.until_step(2)
        job.break_pipe()
        job.signal(signal.Signals[name])
        assert job.wait() == 128 + signal.Signals[name]
    assert job.folder.latest() == last_step(tmp_path) >= 2


@pytest.mark.slow
def test_ctrl_c_under_a_real_tee_saves_and_a_chatty_simulator_survives_the_pipe(tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import gymnasium\n"
        "class Chatty(gymnasium.Wrapper):\n"
        "    def __init__(self): super().__init__(gymnasium.make('Pendulum-v1'))\n"
        "    def step(self, action): print('step', flush=True); return super().step(action)\n"
    )
    settings = f"env.id=chatty.py:Chatty smoke=true env.processes=1 {' '.join(ENDLESS)} run.dir=run"
    script = (
        f"trap : INT; {sys.executable} -m triga train gymnasium_ppo_mlp {settings} 2>&1 | tee log; exit $PIPESTATUS"
    )
    with subprocess.Popen(
        ["bash", "-c", script], cwd=tmp_path, stdout=subprocess.DEVNULL, start_new_session=True
    ) as job:
        while len(RunFolder(tmp_path / "run").metrics()) < 2:
            assert job.poll() is None
            time.sleep(0.05)
        os.killpg(job.pid, signal.SIGINT)
        assert job.wait(60) == 130
    lines = RunFolder(tmp_path / "run").metrics()
    assert RunFolder(tmp_path / "run").latest() == lines[-1]["step"] and "perf/simulator_restarts" not in lines[-1]


@pytest.mark.slow
@pytest.mark.parametrize("closed", [["stdout"], ["stderr"], ["stdout", "stderr"]], ids="+".join)
def test_closed_streams_change_nothing(closed, robot, tmp_path):
    assert forked.run("train", robot, f"run.dir={tmp_path}", closed=closed)[0] == 0
    assert forked.run("eval", tmp_path, closed=closed)[0] == 0
    assert last_step(tmp_path) == RunFolder(tmp_path).latest() == 2 and len(list(tmp_path.glob("eval/step_2_*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "message"), [("raise", "the user's own fault"), ("exit", "called sys.exit(0)")])
@pytest.mark.parametrize("processes", [0, 1])
def test_a_reward_that_keeps_raising_or_exiting_fails_the_run_and_the_finished_steps_are_saved(
    fault, message, processes, text, tmp_path
):
    settings = [faulty(text), *ENDLESS, f"reward.processes={processes}", "reward.retries=0", f"run.dir={tmp_path}"]
    status, output = forked.run("train", text, *settings, env=faults("reward", from_28=fault))
    assert status == 1 and output.count("error: ") == 1 and message in output and "Saved step 6. To go on" in output
    assert RunFolder(tmp_path).latest() == last_step(tmp_path) == 6


def test_an_array_as_a_reward_gets_one_line_and_no_json_holds_a_nan(text, tmp_path):
    settings = [faulty(text), "reward.retries=0", f"run.dir={tmp_path}"]
    status, output = forked.run("train", text, *settings, env=faults("reward", at_16="array"))
    (warning,) = (line for line in output.splitlines() if "not one number" in line)
    assert status == 0
    assert len(warning) < 300
    assert metrics(tmp_path)[-1]["failed_groups"] == 1
    transcripts = list(tmp_path.glob("episodes/*/*.json"))
    for path in (*transcripts, *tmp_path.glob("eval/*")):
        json.loads(path.read_text(), parse_constant=pytest.fail)
    assert json.loads(transcripts[0].read_text())["details"] == {"note": None}


def test_sys_exit_in_a_loss_or_at_import_is_a_failure(robot, tmp_path):
    settings = [f"algorithm.loss={FAULTY}:loss", *ENDLESS, f"run.dir={tmp_path / 'run'}"]
    status, output = forked.run("train", robot, *settings, env=faults("loss", at_5="exit"))
    assert status == 1 and "called sys.exit(0)" in output and RunFolder(tmp_path / "run").latest() == 3
    (tmp_path / "script.py").write_text("import sys\nsys.exit(0)\n")
    with pytest.raises(UserError, match=r"called sys\.exit\(0\)"):
        train(tmp_path / "other", robot, f"algorithm.loss={tmp_path}/script.py:loss")


def test_a_step_whose_evaluation_was_cut_short_is_saved_and_evaluated_on_resume(robot, tmp_path, monkeypatch):
    unbroken = train(tmp_path / "unbroken", robot, "run.save_every=0")

    evaluate = evaluation.evaluate

    async def fail_after_training(eval_set, runtime, step, *rest):
        if step:
            raise RunError("the evaluation failed.")
        return await evaluate(eval_set, runtime, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"evaluation failed.\nSaved step 2"):
        patch.setattr(evaluation, "evaluate", fail_after_training)
        train(tmp_path / "run", robot, "run.save_every=0")
    assert "eval/success" not in metrics(tmp_path / "run")[-1]
    assert train(tmp_path / "run", robot, "run.save_every=0") == unbroken


HANGS = {
    "reward": (lambda robot, text: [text, faulty(text)], {"from_28": "hang"}),
    "loss": (lambda robot, text: [robot, f"algorithm.loss={FAULTY}:loss"], {"from_5": "hang"}),
    "reward with the GIL": (lambda robot, text: [text, faulty(text)], {"from_28": "hang with the GIL"}),
    "reward in C": (lambda robot, text: [text, faulty(text), "run.silence_s=1"], {"from_28": "hang in C"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("where", HANGS)
@pytest.mark.parametrize("ending", ["timeout", "SIGTERM"])
def test_code_that_hangs_in_this_process_escapes_neither_the_timeout_nor_sigterm(where, ending, robot, text, tmp_path):
    recipe, plan = HANGS[where]
    limit = "run.timeout_s=6" if ending == "timeout" else "run.stop_grace_s=0.2"
    settings = [*recipe(robot, text), *ENDLESS, limit, "run.max_restarts=0", f"run.dir={tmp_path}"]
    with Forked("train", *settings, env=faults(where.split()[0], **plan)) as job:
        assert job.until(lambda: "hanging" in job.output), job.output
        if ending == "SIGTERM":
            job.signal(signal.SIGTERM)
        assert job.wait() == (143 if ending == "SIGTERM" else 1), job.output
    assert ending == "SIGTERM" or ("run.timeout_s" in job.output and "faulty.py" in job.output), job.output
    assert job.folder.latest() == last_step(tmp_path) == 3 and "Saved step 3" in job.output


@pytest.mark.slow
def test_a_hang_that_passes_costs_a_restart_and_no_step(text, tmp_path):
    (armed := tmp_path / "armed").touch()
    settings = ["train", text, faulty(text), "run.steps=5", "run.save_every=0", "run.eval_every=0", "run.timeout_s=6"]
    variables = faults("reward", at_28="hang") | {"FAULTS_ONCE": str(armed)}
    status, output = forked.run(*settings, f"run.dir={tmp_path / 'run'}", env=variables)
    assert status == 0 and "Restart 1 of 3, from step 3" in output
    assert forked.run(*settings, f"run.dir={tmp_path / 'unbroken'}")[0] == 0
    assert same(weights(tmp_path / "run", 5), weights(tmp_path / "unbroken", 5))


def test_a_second_ctrl_c_gives_up_the_step_in_hand_and_still_saves(text, tmp_path):
    settings = [faulty(text), *ENDLESS, "run.stop_grace_s=1000", f"run.dir={tmp_path}"]
    with Forked("train", text, *settings, env=faults("reward", from_28="hang")) as job:
        assert job.until(lambda: "hanging" in job.output)
        job.signal(signal.SIGINT)
        assert job.until(lambda: "Press Ctrl-C again" in job.output)
        job.signal(signal.SIGINT)
        assert job.wait() == 130 and job.folder.latest() == 3


def test_a_last_ctrl_c_inside_a_save_keeps_the_previous_checkpoint_and_leaves_no_timer(robot, tmp_path):
    """The interrupt abandons the event loop with its tasks, so this runs in a process of its own."""
    script = f"""if True:
        import signal, walk
        from triga.cli import commands
        from triga.runner import checkpoint

        async def interrupt_at_two(runtime, folder, position, save=checkpoint.save):
            await save(runtime, folder, position)
            if position.step == 2:
                raise KeyboardInterrupt

        checkpoint.save = interrupt_at_two
        try:
            commands.train({str(robot)!r}, [{f"run.dir={tmp_path}"!r}, "run.steps=3"])
        except KeyboardInterrupt:
            print(signal.getitimer(signal.ITIMER_VIRTUAL), signal.getsignal(signal.SIGTERM) == signal.SIG_DFL)
    """
    support = {"PYTHONPATH": os.pathsep.join(sys.path)}
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=os.environ | support)
    assert ended.stdout.endswith("(0.0, 0.0) True\n"), ended.stderr
    assert ended.returncode == 0 and RunFolder(tmp_path).latest() == 1


def test_restarts_are_renewed_by_progress_and_spent_without_it(robot, tmp_path, monkeypatch):
    update, strikes = BaseTrainer.train_step, [2, 3, 4, 5, 6, 6]

    def fail_on_cue(trainer, batch, step):
        if strikes and step == strikes[0]:
            raise Fault(f"fault at step {strikes.pop(0)}.")
        return update(trainer, batch, step)

    monkeypatch.setattr(BaseTrainer, "train_step", fail_on_cue)
    with pytest.raises(RunError, match=r"fault at step 6.\n.*restarts are spent.\nSaved step 5"):
        train(tmp_path, robot, "run.steps=9", "run.save_every=0", "run.max_restarts=1")
    assert not strikes and [line["step"] for line in metrics(tmp_path)] == list(range(6))


def test_a_full_disk_gets_one_message_and_leaves_no_partial_checkpoint(robot, tmp_path, monkeypatch, capsys):
    opened = Path.open

    def full_at_step_two(path, *arguments, **options):
        return opened(Path("/dev/full") if ".step_2" in str(path) else path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full_at_step_two)
        assert cli.main(["train", str(robot), f"run.dir={tmp_path}"]) == 1
    said = capsys.readouterr().err
    assert said.count(os.strerror(errno.ENOSPC)) == 1 and "Free some space" in said and "Saved step 1" in said, said
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step_1"]
    assert train(tmp_path, robot)[-1]["step"] == 2


@pytest.mark.slow
def test_a_failed_video_costs_one_warning_in_training_and_in_evaluation(tmp_path):
    broken = os.environ | {"IMAGEIO_FFMPEG_EXE": "/bin/false"}
    for arguments in (["train", *REACH, "eval.record=2", f"run.dir={tmp_path}"], ["eval", tmp_path]):
        result = triga(*arguments, env=broken)
        assert result.returncode == 0 and result.stderr.count("a video could not be written") == 1, result.stderr
    assert json.loads(result.stdout)["count"] == 4 and not list(tmp_path.rglob("*.mp4"))


@pytest.mark.parametrize("how", ["1 / 0", "__import__('os').abort()"])
def test_a_renderer_that_raises_or_crashes_costs_only_the_videos(how, tmp_path, caplog):
    (tmp_path / "task.py").write_text(
        f"import sys\nsys.path.append({str(ROOT / 'tests/support')!r})\nimport toy\n"
        f"class Task(toy.Walk):\n    def render(self): return {how}\n"
    )
    lines = train(tmp_path / "run", "gymnasium_ppo_mlp", f"env.id={tmp_path}/task.py:Task", *REACH[2:])
    assert "eval/success" in lines[-1] and " videos" in caplog.text


@pytest.mark.parametrize(
    "broken",
    [
        "torch.utils.tensorboard.SummaryWriter.add_scalar",
        "torch.utils.tensorboard.SummaryWriter.__exit__",
        "wandb.init",
        "triga.results.report.page.write",
        "triga.workers.monitor.Monitor.write_trace",
        "triga.results.progress.Display.show",
    ],
)
def test_nothing_that_only_displays_ends_a_run(broken, robot, tmp_path, monkeypatch, caplog):
    def fail(*arguments, **options):
        raise ConnectionError("it broke")

    monkeypatch.setattr(broken, fail)
    lines = train(tmp_path, robot, "log.wandb=true" if "wandb" in broken else "log.tensorboard=true")
    assert lines[-1]["step"] == RunFolder(tmp_path).latest() == 2 and caplog.text.count("it broke") == 1


def test_a_transcript_that_cannot_be_written_ends_no_run(text, tmp_path, caplog):
    train(tmp_path, text, "run.steps=0")
    (tmp_path / "episodes").rename(tmp_path / "kept")
    (tmp_path / "episodes").touch()
    assert (
        "eval/success" in train(tmp_path, text, "run.steps=2")[-1]
        and caplog.text.count("transcript could not be kept") == 1
    )


def test_evaluations_do_not_each_rebuild_the_report(robot, tmp_path, monkeypatch):
    built, write = [], page.write

    def slowly(runs, path):
        built.append(runs[0].lines[-1]["step"])
        time.sleep(1 if len(built) == 1 else 0)
        write(runs, path)

    monkeypatch.setattr(page, "write", slowly)
    train(tmp_path, robot, "run.steps=10", "run.eval_every=1")
    assert built == [0, 10]


def test_deleted_checkpoints_never_cost_the_results(robot, tmp_path, caplog):
    before, evaluated = train(tmp_path, robot), (tmp_path / "eval/step_2.json").read_text()
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(UserError, match=r"results up to step 2, but .*checkpoints is gone"):
        train(tmp_path, robot)
    assert metrics(tmp_path) == before
    (tmp_path / "checkpoints").mkdir()  # as after a kill before the first save
    train(tmp_path, robot, "optim.lr=0.1")
    assert metrics(tmp_path / "superseded/1") == before != metrics(tmp_path) and "superseded/1" in caplog.text
    assert (tmp_path / "superseded/1/eval/step_2.json").read_text() == evaluated


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["eval", "export"])
def test_a_live_run_does_not_remove_the_checkpoint_that_is_being_read(reader, robot, tmp_path, monkeypatch):
    run, load = tmp_path / "run", store.load
    train(run, robot, "run.keep_checkpoints=1")

    def after_the_run_has_gone_on(folder, name):
        assert forked.run("train", robot, "run.keep_checkpoints=1", "run.steps=4", f"run.dir={run}")[0] == 0
        return load(folder, name)

    with monkeypatch.context() as patch:
        patch.setattr(store, "load", after_the_run_has_gone_on)
        if reader == "eval":
            evaluate_command(str(run), [])
        else:
            deploy.export(str(run), str(tmp_path / "export"), None, "float32", False, [])
    assert RunFolder(run).saved_steps() == [2, 4]
    train(run, robot, "run.keep_checkpoints=1", "run.steps=5")
    assert RunFolder(run).saved_steps() == [5]
