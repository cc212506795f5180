"""A run's folder. Whenever the process is killed, what is on disk can be resumed."""

import fcntl
import itertools
import json
import logging
import re
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

from triga.config import recipes
from triga.results import claims, files, migrations, scores
from triga_envs import UserError

log = logging.getLogger(__name__)

FORMAT = 3
CHECKPOINT_FORMAT = 3
EVALUATION_FORMAT = 1

TRAINING_SAMPLES = "train"
"""The folder, under `episodes/`, of the training episodes that are kept."""

Step = int | Literal["best"] | None
"""Which checkpoint is meant. None is the newest."""

_OWN_NAMES = ("config.yaml", "metrics.jsonl", "checkpoints", "eval", "episodes", "trace.json", "report.html")
_STATE = "state.json"
_COPY_MARK = ".copied_by_triga"


def new_path(recipe: str) -> Path:
    """Return a path under runs/ that no run has, not even one that starts in the same second."""
    return Path(f"runs/{Path(recipe).stem}_{time.strftime('%Y%m%d_%H%M%S')}_{secrets.token_hex(3)}")


def _by_step(folder: Path) -> dict[int, Path]:
    """Return the entries named step_N or step_N.json, in order."""
    found = ((re.fullmatch(r"step_(\d+)(\.json)?", path.name), path) for path in folder.glob("step_*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def is_checkpoint(path: Path) -> bool:
    return (path / _STATE).is_file()


def read_state(checkpoint: Path) -> dict[str, Any]:
    return migrations.checkpoint(files.read_versioned(checkpoint / _STATE, CHECKPOINT_FORMAT))


def write_state(checkpoint: Path, **state: Any) -> None:
    """Write a checkpoint's last file, which lists the others."""
    contents = {"format": CHECKPOINT_FORMAT, **state, "files": _files_in(checkpoint)}
    files.write_atomically(checkpoint / _STATE, files.to_json(contents) + "\n")


def _files_in(checkpoint: Path) -> list[str]:
    found = (path for path in checkpoint.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(str(path.relative_to(checkpoint)) for path in found if path != checkpoint / _STATE)


def _is_all_trigas(checkpoint: Path) -> bool:
    """Whether a checkpoint's folder holds nothing but the files that it lists."""
    try:
        listed = read_state(checkpoint)["files"]
    except UserError:
        return False
    return all(any(fnmatchcase(name, pattern) for pattern in listed) for name in _files_in(checkpoint))


class RunFolder:
    """The folder that holds a run's settings, metrics, evaluations and checkpoints."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser()
        self.config_file = self.path / "config.yaml"
        self.trace_file = self.path / "trace.json"
        self.report_file = self.path / "report.html"
        self.logs = self.path / "logs"
        self.checkpoints = self.path / "checkpoints"
        self.initial = self.path / "init_from"
        """The run's own export of `run.init_from`."""
        self._metrics = self.path / "metrics.jsonl"
        self._identity = self.path / "run.json"

    def claim(self) -> AbstractContextManager[None]:
        return claims.claim(self.path, f"run.dir={self.path}")

    def is_run(self) -> bool:
        return self._identity.exists()

    def inner_runs(self) -> list[Path]:
        """Return the runs directly inside this folder, as a sweep's are."""
        return [file.parent for file in sorted(self.path.glob(f"*/{self._identity.name}"))]

    def suggest_inner_run(self) -> str:
        """Return a sentence that names one of those, or else nothing."""
        inner = self.inner_runs()
        return f"Name one of the runs in it, such as {inner[0]}." if inner else ""

    def has_results(self) -> bool:
        """Whether it is a run that got as far as a line of metrics or a checkpoint."""
        return self.is_run() and self.config_file.exists() and (self._metrics.exists() or self.latest() is not None)

    def is_finished(self, steps: int) -> bool:
        return self.latest() == steps and not self.awaits_evaluation()

    def check_vacant(self, names: Iterable[str] = _OWN_NAMES) -> None:
        """Refuse a folder that is not a run's, if it has something under a name that is about to be written."""
        if taken := [name for name in names if (self.path / name).exists()]:
            raise UserError(f"{self.path} is not a Triga run, but holds {taken[0]}. Choose another run.dir.")

    @contextmanager
    def writing_initial(self) -> Iterator[Path]:
        """Give a folder to fill, which becomes `initial`. It replaces only one that an earlier start has left."""
        if (self.initial / _COPY_MARK).exists():
            shutil.rmtree(self.initial)
        self.check_vacant([self.initial.name])
        with claims.new_folder(self.initial) as partial:
            yield partial
            (partial / _COPY_MARK).touch()

    def identity(self) -> dict[str, Any]:
        """Read `run.json`."""
        return migrations.run(files.read_versioned(self._identity, FORMAT), self.recipe)

    def recipe(self, *, migrated: bool = True) -> dict[str, Any]:
        """Read `config.yaml`."""
        contents = recipes.read(str(self.config_file))
        version = files.read_versioned(self._identity, FORMAT)["format"]
        return migrations.config(contents, version) if migrated else contents

    def write_identity(self, **contents: Any) -> None:
        files.write_atomically(self._identity, files.to_json({"format": FORMAT, **contents}, indent=1) + "\n")

    def rewind(self, step: int | None) -> None:
        """Move whatever came after `step` into `superseded/`, because it is about to be redone."""
        last = -1 if step is None else step
        lines = self.metrics()
        later_lines = [line for line in lines if line["step"] > last]
        parents = [self.path / "eval", self.path / "episodes", self.checkpoints]
        parents += [inner for parent in parents[:2] for inner in parent.glob("*/")]
        by_step = (_by_step(parent).items() for parent in parents)
        later_files = [path for at, path in itertools.chain(*by_step) if at > last]
        with files.writing(self.path):
            for unfinished in (*self.checkpoints.glob(".step_*.partial"), *self.checkpoints.glob(".step_*.old")):
                shutil.rmtree(unfinished)
            if later_lines or later_files:
                candidates = (self.path / "superseded" / str(number) for number in itertools.count(1))
                superseded = next(folder for folder in candidates if not folder.exists())
                files.write_atomically(superseded / self._metrics.name, _json_lines(later_lines))
                for path in later_files:
                    moved = superseded / path.relative_to(self.path)
                    moved.parent.mkdir(parents=True, exist_ok=True)
                    path.rename(moved)
                since = "so far" if step is None else f"after step {step}"
                log.warning(f"the results {since} cannot be gone on from, and were moved to {superseded}.")
            if self._metrics.exists():
                files.write_atomically(self._metrics, _json_lines([line for line in lines if line["step"] <= last]))
            self.checkpoints.mkdir(exist_ok=True)

    def metrics(self) -> list[dict[str, Any]]:
        """Read the lines of `metrics.jsonl`. A last line with no end was cut short by a kill, and is left out."""
        lines = self._metrics.read_text("utf-8").split("\n")[:-1] if self._metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except json.JSONDecodeError as error:
            raise UserError(f"{self._metrics} has a damaged line, {error.doc[:40]!r}. Remove it to go on.") from None

    def log(self, metrics: dict[str, Any]) -> None:
        files.append_line(self._metrics, files.to_json(metrics))

    def amend(self, metrics: dict[str, Any]) -> None:
        """Add to the line of a step that may have been logged already."""
        lines = {line["step"]: line for line in self.metrics()}
        lines[metrics["step"]] = lines.get(metrics["step"], {}) | metrics
        files.write_atomically(self._metrics, _json_lines(list(lines.values())))

    def write_evaluation(self, name: str, report: dict[str, Any]) -> Path:
        path = self.path / "eval" / f"{name}.json"
        files.write_atomically(path, files.to_json(report, indent=1) + "\n")
        return path

    def evaluations(self, eval_set: str = "") -> list[Path]:
        """Return the files of the evaluations that were made in training, in order: the run's own, or a set's."""
        return list(_by_step(self.path / "eval" / eval_set).values())

    def eval_sets(self) -> list[str]:
        """Return the names of the sets that have been evaluated."""
        return sorted(path.name for path in self.path.glob("eval/*/"))

    def is_held_out(self, eval_set: str = "") -> bool:
        """Whether the newest evaluation of this set, or of the run's own, ran from starts that training never saw."""
        reports = (files.read_versioned(file, EVALUATION_FORMAT) for file in self.evaluations(eval_set)[-1:])
        return all(report["protocol"].get("held_out", True) for report in reports)

    def later_evaluations(self) -> list[Path]:
        """Return the files that `triga eval` has written, the oldest first."""
        return sorted(self.path.glob("eval/**/step_*_*.json"), key=lambda path: path.stat().st_mtime)

    def training_samples(self) -> dict[int, Path]:
        """Return the folders of the training episodes that were kept, by step."""
        return _by_step(self.recordings(TRAINING_SAMPLES))

    def awaits_evaluation(self) -> bool:
        """Whether the run was stopped between its newest checkpoint's update and that step's evaluation."""
        latest = self.latest()
        if latest is None or not read_state(self.checkpoint(latest))["evaluation_due"]:
            return False
        return not any(line["step"] == latest and scores.evaluated(line) for line in self.metrics())

    def recordings(self, name: str) -> Path:
        return self.path / "episodes" / name

    def saved_steps(self) -> list[int]:
        return list(_by_step(self.checkpoints))

    def latest(self) -> int | None:
        """Return the step of the newest checkpoint."""
        return max(self.saved_steps(), default=None)

    def best(self, *, saved: bool = True) -> tuple[scores.Score, int] | None:
        """Return the best evaluation's score and step. With `saved`, only steps that have a checkpoint count."""
        steps = set(self.saved_steps())
        lines = (line for line in self.metrics() if line["step"] in steps or not saved)
        return max(((score, line["step"]) for line in lines if (score := scores.score(line))), default=None)

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step_{step}"

    @contextmanager
    def holding(self, step: Step) -> Iterator[int]:
        """Give a step that has a checkpoint, this one or else the newest, and keep a live run from removing it."""
        while True:
            chosen = self._choose(step)
            with ExitStack() as stack:
                with suppress(OSError):  # If its state is missing, whoever reads the checkpoint says so.
                    state = stack.enter_context((self.checkpoint(chosen) / _STATE).open("rb"))
                    fcntl.flock(state, fcntl.LOCK_SH)
                if self.checkpoint(chosen).exists():
                    yield chosen
                    return

    def _choose(self, step: Step) -> int:
        saved = self.saved_steps() if self.is_run() and self.identity() else []
        if not saved:
            raise UserError(f"{self.path} is not a run with a checkpoint. {self.suggest_inner_run()}".strip())
        if step == "best":
            return self._best_saved_step()
        if step is not None and step not in saved:
            raise UserError(f"{self.path} has no checkpoint of step {step}. It has: {', '.join(map(str, saved))}.")
        return saved[-1] if step is None else step

    def _best_saved_step(self) -> int:
        kept, overall = self.best(), self.best(saved=False)
        if kept is None or overall is None:
            raise UserError(
                f"{self.path} has no checkpoint of a step that was evaluated. run.keep_best=true keeps one."
            )
        if kept[0][:-1] != overall[0][:-1]:
            log.warning(
                f"step {kept[1]} is the best that has a checkpoint. Step {overall[1]} was better, and "
                "run.keep_best=true would have kept it."
            )
        return kept[1]

    def make_partial(self, step: int) -> Path:
        """Return an empty folder for a checkpoint's files, under a name that no resume looks at."""
        partial = self.checkpoints / f".step_{step}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        with files.writing(partial):
            partial.mkdir(parents=True)
        return partial

    def commit(self, partial: Path, step: int) -> None:
        """Give a whole checkpoint its name, once it and the metrics up to it are on disk.

        Each of its files has been synced by whoever wrote it, on that worker's own node.
        """
        with files.writing(self.checkpoint(step)):
            for path in (partial, *self.path.glob(self._metrics.name)):
                files.sync(path)
            partial.rename(self.checkpoint(step))
            files.sync(self.checkpoints)

    def remove_old_checkpoints(self, keep: int, best: int | None = None) -> None:
        """Remove all checkpoints but the newest `keep`, and that of the step `best`.

        One that is being read stays until a later call, as does one that cannot be removed. One that holds a file of
        the user's stays whole.
        """
        for old in (self.checkpoint(step) for step in self.saved_steps()[:-keep] if step != best):
            with suppress(OSError):
                if not _is_all_trigas(old):
                    continue
                with (old / _STATE).open("ab") as state:
                    if not claims.lock(state.fileno()):
                        continue
                    hidden = old.rename(old.with_name(f".{old.name}.old"))
                shutil.rmtree(hidden)


def _json_lines(lines: list[dict[str, Any]]) -> str:
    return "".join(files.to_json(line) + "\n" for line in lines)
