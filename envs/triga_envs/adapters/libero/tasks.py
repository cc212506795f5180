"""LIBERO's files, read without importing it: its own reader needs torch, and unpickles anything."""

import codecs
import importlib.util
import os
import pickle
import re
import runpy
import sys
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from triga_envs.adapters.libero import pro
from triga_envs.errors import MissingAssets, UserError, suggest

TIME_LIMITS = {"libero_spatial": 220, "libero_object": 280, "libero_goal": 300, "libero_10": 520, "libero_90": 400}
"""Each suite's time limit, as OpenVLA and openpi evaluate. LIBERO sets none."""
_ASSETS = ("articulated_objects", "scenes", "stable_hope_objects", "stable_scanned_objects", "turbosquid_objects")


class LiberoTask(NamedTuple):
    """One BDDL file: a scene, the regions in which its objects start, and a goal."""

    suite: str
    stem: str
    file: Path | None = None
    """The BDDL file of a task of the user's own, which belongs to no suite."""

    @property
    def name(self) -> str:
        return self.stem if self.file else f"{self.suite}/{self.stem}"

    @property
    def perturbation(self) -> str | None:
        """The kind of change that LIBERO-PRO has made to the task, if any."""
        return pro.SUITES[self.suite][1] if self.suite in pro.SUITES else None

    @property
    def time_limit(self) -> int:
        if self.file:
            return max(TIME_LIMITS.values())
        return TIME_LIMITS[pro.SUITES[self.suite][0] if self.suite in pro.SUITES else self.suite]

    @property
    def instruction(self) -> str:
        """The task's instruction, from its file's name, as in the benchmark and its demonstrations.

        The one inside the file can differ. Where LIBERO-PRO changes the wording or the goal, only that one has changed.
        """
        if self.file:
            return _instruction_in(self.file)
        if self.perturbation in ("language", "task"):
            return _instruction_in(self.definition).lower()
        return re.sub(r"^[A-Z_]+SCENE\d+_", "", self.stem).replace("_", " ")

    @property
    def definition(self) -> Path:
        return self.file or root() / "bddl_files" / self.suite / f"{self.stem}.bddl"

    @contextmanager
    def as_plain_file(self) -> Iterator[str]:
        """Give the path of a copy that LIBERO's reader takes in any locale: ASCII, with no byte-order mark."""
        with tempfile.NamedTemporaryFile("w", encoding="ascii", errors="replace", suffix=".bddl") as copy:
            copy.write(_text_of(self.definition))
            copy.flush()
            yield copy.name

    def initial_states(self) -> np.ndarray:
        """Read the task's fixed starting states, as [trials, time + positions + velocities]."""
        file = root() / "init_files" / self.suite / f"{self.stem}.pruned_init"
        if pro.is_active():
            with np.load(f"{file}.npz") as arrays:
                return arrays["states"]
        with zipfile.ZipFile(file) as archive:
            name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
            return _ArrayReader(archive.open(name)).load()


def root() -> Path:
    spec = importlib.util.find_spec("libero")
    assert spec and spec.submodule_search_locations
    return Path(next(iter(spec.submodule_search_locations))) / "libero"


def _text_of(definition: Path) -> str:
    try:
        return definition.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"env.id: {definition} is not UTF-8 text. Save it as that.") from None


def _instruction_in(definition: Path) -> str:
    without_comments = re.sub(r";.*", "", _text_of(definition))
    found = re.search(r"\(\s*:language\s+([^)\s][^)]*)\)", without_comments, re.IGNORECASE)
    if not found:
        raise UserError(f"env.id: {definition} has no instruction, such as (:language put the bowl on the plate).")
    if "(" in found[1]:
        raise UserError(f"env.id: LIBERO cannot read the brackets in the :language line of {definition}. Remove them.")
    return " ".join(found[1].split())


def parts(selection: str) -> list[str]:
    """Cut a selection at each + or comma, unless the whole of it is the path of one file."""
    is_one_file = is_file_name(selection) and os.path.isfile(os.path.expanduser(selection))  # noqa: PTH111, PTH113
    return [selection] if is_one_file else [part.strip() for part in re.split(r"[+,]", selection)]


def is_file_name(part: str) -> bool:
    return part.lower().endswith(".bddl")


def select(selection: str) -> list[LiberoTask]:
    """Return the tasks that a selection names: suites, their tasks by number or name, or BDDL files, joined with +, as
    in `libero_goal`, `spatial+10/3`, `libero_130`, `spatial_pro` or `object+mine.bddl`.
    """
    named = {part: _parse(part) for part in parts(selection) if not is_file_name(part)}
    if any(suite in pro.SUITES for suites, _ in named.values() for suite in suites):
        pro.activate()
    stems = runpy.run_path(str(root() / "benchmark/libero_suite_task_map.py"))["libero_task_map"]
    chosen: list[LiberoTask] = []
    for part in parts(selection):
        if is_file_name(part):
            chosen.append(_own_task(part))
            continue
        suites, one = named[part]
        for suite in suites:
            in_suite = stems[suite] if one is None else [_stem(suite, stems[suite], one)]
            chosen += [LiberoTask(suite, stem) for stem in in_suite]
    chosen = list(dict.fromkeys(chosen))
    if repeated := [name for name, count in Counter(task.name for task in chosen).items() if count > 1]:
        raise UserError(
            f"env.id: two files are called {repeated[0]}.bddl, so their results would be mixed. Rename one."
        )
    return chosen


def base_suites(selection: str) -> set[str]:
    """Return the suites that a selection draws on, with LIBERO-PRO's as those that they perturb. No file is read."""
    suites = {suite for part in parts(selection) if not is_file_name(part) for suite in _parse(part)[0]}
    return {pro.SUITES[suite][0] if suite in pro.SUITES else suite for suite in suites}


def _own_task(typed: str) -> LiberoTask:
    file = Path(typed).expanduser()
    if not file.is_file():
        raise UserError(f"env.id: there is no file {typed}.")
    _instruction_in(file)
    return LiberoTask("", file.stem, file.resolve())


def subsets(tasks: Sequence[LiberoTask]) -> list[tuple[str, ...]]:
    """Return the `Simulator.subsets` that report each kind of perturbation apart, if any task is perturbed."""
    return [(task.perturbation or "unperturbed",) for task in tasks] if any(t.perturbation for t in tasks) else []


def _parse(part: str) -> tuple[list[str], str | None]:
    """Return the suites that one part of a selection names, and the task after its slash, if it has one."""
    typed, slash, one = part.strip().partition("/")
    suite = "libero_" + re.sub(r"^libero[-_]", "", typed.lower()).replace("long", "10")
    base, _, kind = suite.rpartition("_")
    if base in pro.BASE_SUITES and kind == "env":
        raise UserError(f"env.id: LIBERO-PRO has published no initial states for {typed}. Try {base}_pro.")
    suite = next((name for name, meaning in pro.SUITES.items() if meaning == (base, kind)), suite)
    if suite in ("libero_130", "libero_all") and not slash:
        return list(TIME_LIMITS), None
    if suite not in (*TIME_LIMITS, *pro.SUITES, *pro.GROUPS):
        known = [name.removeprefix("libero_") for name in (*TIME_LIMITS, "libero_130", *pro.GROUPS, *pro.SUITES)]
        raise UserError(f"env.id: LIBERO has no suite {typed}. {suggest(suite.removeprefix('libero_'), known)}")
    return pro.GROUPS.get(suite, [suite]), one if slash else None


def _stem(suite: str, stems: Sequence[str], typed: str) -> str:
    if typed in stems:
        return typed
    if typed.isdecimal() and int(typed) < len(stems):
        return stems[int(typed)]
    hint = "" if typed.isdecimal() else suggest(typed, stems)
    raise UserError(f"env.id: {suite} has tasks 0 to {len(stems) - 1}, and no {typed}. {hint}".strip())


def require_assets() -> None:
    """Raise if LIBERO's assets are missing.

    LIBERO would fetch them in every process at once, and go on if that failed.
    """
    if pro.is_active():  # It brings all of them.
        return
    own = root() / "assets"
    folder = own if own.exists() else Path.home() / ".cache/libero/assets"
    if not all((folder / name).is_dir() for name in _ASSETS):
        beside = Path(sys.executable).with_name("link_assets")
        command = f"hf download lerobot/libero-assets --repo-type dataset --local-dir {folder}"
        fix = f"{beside} --fetch libero" if beside.exists() else command
        raise MissingAssets(f"LIBERO needs its assets. Fetch them with `{fix}`.")


def benchmark_differences(mujoco_version: str) -> list[str]:
    version = tuple(int(part) for part in mujoco_version.split(".")[:3] if part.isdecimal())
    changes = {(3, 3, 3): "renders LIBERO's floors darker", (3, 4): "settles a bowl in libero_spatial/5 elsewhere"}
    return [f"MuJoCo {mujoco_version} {change}" for since, change in changes.items() if version >= since]


class _ArrayReader(pickle.Unpickler):
    """Reads a NumPy array, and refuses any other object."""

    def find_class(self, module: str, name: str) -> Any:
        known = {"_reconstruct": np.empty(0).__reduce__()[0], "ndarray": np.ndarray, "dtype": np.dtype}
        if (module, name) == ("_codecs", "encode"):
            return codecs.encode
        if module.split(".")[0] == "numpy" and name in known:
            return known[name]
        raise UserError(f"a file of LIBERO's initial states holds a {module}.{name}, which is not an array.")
