"""A run's folder. Whenever the process is killed, what is on disk can be resumed."""

import fcntl
import itertools
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from triga import recipes
from triga.config import Config
from triga.overrides import flatten
from triga_envs import UserError

FORMAT = 1
EVALUATION_FORMAT = 1

_FREE_ON_RESUME = (
    "run.dir",
    "run.steps",
    "run.epochs",
    "run.save_every",
    "run.eval_every",
    "run.keep_checkpoints",
    "run.max_lag",
    "run.max_restarts",
    "run.silence_s",
    "run.timeout_s",
    "placement.",
    "cluster.",
    "eval.record",
    "log.",
    "env.processes",
    "reward.processes",
    "env.shards",
    "env.python",
    "env.device",
    "env.timeout_s",
    "engine.batch_decisions",
    "trainer.",
    "engine.tensor_parallel",
    "engine.memory_fraction",
    "engine.eager",
    "policy.compile",
)
"""Keys that say where, how long, how fast or how loudly, and not what is learned."""


def new_path(recipe: str) -> Path:
    """A path under runs/ that no run has."""
    stem = f"runs/{Path(recipe).stem}_{time.strftime('%Y%m%d_%H%M%S')}"
    names = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
    return next(Path(name) for name in names if not Path(name).exists())


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    try:
        contents = json.loads(path.read_text())
        version = contents["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged or missing: {error}") from None
    if version > newest:
        raise UserError(f"{path} has format {version}, and this Triga reads up to {newest}. Upgrade Triga.")
    return contents


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    _sync(partial)
    partial.replace(path)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _by_step(folder: Path) -> dict[int, Path]:
    """The entries named step_N or step_N.json, in order."""
    found = ((re.fullmatch(r"step_(\d+)(\.json)?", path.name), path) for path in folder.glob("step_*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.config_file = self.path / "config.yaml"
        self.trace_file = self.path / "trace.json"
        self.report_file = self.path / "report.html"
        self.logs = self.path / "logs"
        self._metrics = self.path / "metrics.jsonl"
        self._identity = self.path / "run.json"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder against other processes. Folders made for it are removed again if nothing is written."""
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise UserError(f"run.dir={self.path} cannot be used as a folder: {error.strerror}.") from None
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"another process is training in {self.path}. Choose another run.dir.") from None
            except OSError:
                pass  # a network file system without locks
            yield
        finally:
            with suppress(OSError):
                for folder in made:
                    folder.rmdir()
            os.close(descriptor)

    def is_run(self) -> bool:
        return self._identity.exists()

    def identity(self) -> dict[str, Any]:
        return read_versioned(self._identity, FORMAT)

    def check(self, config: Config) -> None:
        """Refuse to go on with another run's files, or to overwrite files that are not a run's."""
        if not self.is_run():
            names = ("config.yaml", "metrics.jsonl", "checkpoints", "eval", "episodes", "trace.json", "report.html")
            if taken := [name for name in names if (self.path / name).exists()]:
                raise UserError(f"{self.path} is not a Triga run, but holds {taken[0]}. Choose another run.dir.")
            return
        self.identity()
        if not self.config_file.exists() or (self.latest() is None and not self._metrics.exists()):
            return  # it was stopped before its first result
        before, now = (
            flatten(asdict(settings)) | {"eval.temperature": settings.eval_temperature}
            for settings in (recipes.load(str(self.config_file), stored=True), config)
        )
        changed = [
            f"  {key}: {before.get(key)} then, {now.get(key)} now"
            for key in sorted(before.keys() | now.keys())
            if before.get(key) != now.get(key) and (key == "trainer.precision" or not key.startswith(_FREE_ON_RESUME))
        ]
        if changed:
            shown = "\n".join(changed[:8])
            raise UserError(
                f"{self.path} holds a different run:\n{shown}\nRepeat its command, or choose another run.dir."
            )
        if (self.latest() or 0) > config.run.steps:
            raise UserError(f"{self.path} is already at step {self.latest()}, past run.steps={config.run.steps}.")

    def begin(self, config: Config) -> None:
        """Write the config, and drop whatever came after the last checkpoint, which is about to be redone."""
        if not self.is_run():
            write_atomically(
                self._identity, json.dumps({"format": FORMAT, "id": uuid.uuid4().hex, "cwd": str(Path.cwd())}) + "\n"
            )
        write_atomically(self.config_file, recipes.dump(config))
        latest = self.latest()
        last = -1 if latest is None else latest
        if self._metrics.exists():
            kept = [json.dumps(line) + "\n" for line in self.metrics() if line["step"] <= last]
            write_atomically(self._metrics, "".join(kept))
        for step, path in [*_by_step(self.path / "eval").items(), *_by_step(self.path / "episodes").items()]:
            if step > last:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        for path in (self.path / "checkpoints").glob(".step_*"):
            shutil.rmtree(path)

    def metrics(self) -> list[dict[str, Any]]:
        """The whole lines. A last line with no end was cut short by a kill."""
        lines = self._metrics.read_text().split("\n")[:-1] if self._metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except json.JSONDecodeError as error:
            raise UserError(f"{self._metrics} has a damaged line, {error.doc[:40]!r}. Remove it to go on.") from None

    def log(self, metrics: dict[str, Any]) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps(metrics, allow_nan=False) + "\n")

    def write_evaluation(self, name: str, report: dict[str, Any]) -> Path:
        path = self.path / "eval" / f"{name}.json"
        write_atomically(path, json.dumps(report, indent=1) + "\n")
        return path

    def evaluations(self) -> list[Path]:
        """Those made in training, in order."""
        return list(_by_step(self.path / "eval").values())

    def recordings(self, name: str) -> Path:
        return self.path / "episodes" / name

    def latest(self) -> int | None:
        """The step of the newest checkpoint."""
        return max(_by_step(self.path / "checkpoints"), default=None)

    def choose(self, step: int | None) -> int:
        """A step that has a checkpoint: this one, or else the newest."""
        saved = list(_by_step(self.path / "checkpoints")) if self.is_run() and self.identity() else []
        if not saved:
            raise UserError(f"{self.path} is not a run with a checkpoint.")
        if step is not None and step not in saved:
            raise UserError(f"{self.path} has no checkpoint of step {step}. It has: {', '.join(map(str, saved))}.")
        return saved[-1] if step is None else step

    @contextmanager
    def blaming_paths(self) -> Iterator[None]:
        """Where the run was started from another folder, add that to any mistake."""
        try:
            yield
        except UserError as error:
            if (started := self.identity()["cwd"]) == str(Path.cwd()):
                raise
            raise UserError(f"{error}\nAny relative path in the run's config.yaml was given from {started}.") from None

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step}"

    @contextmanager
    def saving(self, step: int, keep: int) -> Iterator[Path]:
        """A folder to fill. It gets its name only once it is whole and on disk, and then old ones are removed."""
        final = self.checkpoint(step)
        partial = final.with_name(f".{final.name}.partial")
        partial.mkdir(parents=True)
        yield partial
        for path in (*partial.iterdir(), partial, *self.path.glob(self._metrics.name)):
            _sync(path)
        partial.rename(final)
        _sync(final.parent)
        for old in list(_by_step(final.parent).values())[:-keep]:
            shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))
