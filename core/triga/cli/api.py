"""Triga from Python: `triga.train`, `triga.Run` and `triga.load_policy`. All work inside a running event loop too.

Training, evaluating and exporting each run as the `triga` command, in a process of its own. So they give back all
their memory, and an interrupted run saves its work, just as in a terminal.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from triga.cli import commands, deploy
from triga.config.overrides import to_override
from triga.results.folder import RunFolder, Step, new_path
from triga_envs import RunError, UserError

Overrides = Mapping[str, Any] | None
"""Settings by their dotted keys, as in `{"optim.lr": 3e-4, "env.id": "Pendulum-v1"}`."""
Place = str | os.PathLike[str]


class Run:
    """A run's folder. `train` returns one, and `Run(path)` opens any other."""

    def __init__(self, path: Place) -> None:
        self.path = Path(path).expanduser().absolute()
        if not RunFolder(self.path).is_run():
            raise UserError(f"{path} is not a run's folder.")

    def __repr__(self) -> str:
        return f"triga.Run({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    def metrics(self) -> list[dict[str, Any]]:
        """Return a dictionary of metrics for each step, which `pandas.DataFrame` takes as it is."""
        return RunFolder(self.path).metrics()

    def evaluate(self, overrides: Overrides = None, *, step: Step = None) -> dict[str, Any]:
        """Evaluate a checkpoint, by default the newest, and return the summary that `triga eval` prints."""
        printed = _command("eval", str(self.path), *_step_option(step), *_written(overrides))
        return json.loads(printed.splitlines()[-1])

    def export(self, to: Place, *, step: Step = None, dtype: str = "float32", adapter: bool = False) -> Path:
        """Export a checkpoint into a new folder, as `triga export` does, and return that folder."""
        options = [
            f"--to={os.fspath(to)}",
            f"--dtype={dtype}",
            *_step_option(step),
            *(["--adapter"] if adapter else []),
        ]
        _command("export", str(self.path), *options)
        return Path(to).expanduser()


def train(recipe: Place, overrides: Overrides = None) -> Run:
    """Train a shipped recipe or a YAML file, or resume it, as `triga train` does.

    A mistake raises `UserError`, and a run that cannot go on raises `RunError`.
    """
    recipe, written = os.fspath(recipe), _written(overrides)
    folder = str(commands.load(recipe, written, new_path(recipe)).run.dir)
    _command("train", recipe, *written, to_override("run.dir", folder))
    return Run(folder)


def load_policy(path: Place, overrides: Overrides = None, *, step: Step = None) -> Any:
    """Load the policy of a run or an export into this process.

    Its `infer` answers as `triga serve` does. A policy that acts takes an observation, and gives its `actions`. A
    language model takes a request of OpenAI's chat API, and also has `generate(text)`.
    """
    import torch

    if not (step is None or step == "best" or isinstance(step, Integral)):
        raise UserError(f'step={step!r} must be a whole number, or "best".')
    # Building seeds torch, and may start an environment in an event loop. The caller must notice neither.
    with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as thread:
        return thread.submit(deploy.load_policy, os.fspath(path), _written(overrides), step).result()


def _written(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping | None):
        raise UserError('overrides must be a dictionary of dotted keys, as in {"run.steps": 10}.')
    return [to_override(key, value) for key, value in (overrides or {}).items()]


def _step_option(step: Step) -> list[str]:
    return [] if step is None else [f"--step={step}"]


def _command(*arguments: str) -> str:
    """Run the `triga` command, and return its stdout. Its progress goes to `sys.stderr`, and its error is raised."""
    said: list[str] = []
    with TemporaryFile("w+", encoding="utf-8", errors="replace") as stdout:
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "triga", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
        ) as process:
            try:
                _relay(process, said)
            except KeyboardInterrupt:
                process.terminate()  # It may have had the Ctrl-C too, and a second one would cut its step short.
                _relay(process, said)
                raise
        stdout.seek(0)
        printed = stdout.read()
    if process.returncode:
        message = "".join(said).removeprefix("error: ").strip() or f"triga ended with status {process.returncode}."
        raise UserError(message) if process.returncode == 2 else RunError(message)
    return printed


def _relay(process: subprocess.Popen[str], error: list[str]) -> None:
    """Pass a command's stderr on until it ends. The lines of its error are also added to `error`."""
    for line in process.stderr or ():
        if line.startswith(("error: ", "Traceback ")):
            error[:] = [line]
        elif error:
            error.append(line)
        print(line, end="", file=sys.stderr, flush=True)
    process.wait()
