"""What a report reads of a run's folder, and which runs it takes for seeds of one experiment."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from triga.config.overrides import flatten
from triga.results.files import read_versioned
from triga.results.folder import EVALUATION_FORMAT, RunFolder
from triga_envs import UserError

Evaluation = dict[str, Any]
"""The contents of an evaluation's file, with its `set`, which is empty for the run's own, and its `place`."""


@dataclass(frozen=True)
class RunSummary:
    """What a report knows of one run: its settings, metrics and evaluations."""

    name: str
    folder: RunFolder
    settings: dict[str, Any]
    lines: list[dict[str, Any]]
    evaluations: list[Evaluation]
    """The first evaluation, and the last if that is another: the run's own, and then each set's."""
    changes: list[dict[str, Any]]
    """Each setting or file that a resume changed: its `step`, `key`, `before` and `after`."""
    later: list[Evaluation] = field(default_factory=list)
    """The evaluations that `triga eval` has made."""

    @classmethod
    def read(cls, folder: RunFolder, name: str | None = None) -> "RunSummary":
        if not folder.is_run():
            raise UserError(f"{folder.path} is not a run's folder, nor a sweep's.")
        changes = folder.identity()["changes"]
        try:
            settings = flatten(
                yaml.load(folder.config_file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            )
        except (OSError, yaml.YAMLError, AttributeError) as error:
            raise UserError(f"{folder.config_file} is damaged or missing: {error}") from None
        by_set = (folder.evaluations(eval_set) for eval_set in ("", *folder.eval_sets()))
        ends = [_evaluation(folder, file) for files in by_set for file in files[:1] + files[1:][-1:]]
        later = [_evaluation(folder, file) for file in folder.later_evaluations()]
        return cls(name or folder.path.resolve().name, folder, settings, folder.metrics(), ends, changes, later)

    @property
    def is_text(self) -> bool:
        return "rollout.max_new_tokens" in self.settings

    @property
    def experiment(self) -> dict[str, Any]:
        """The settings that say what was tried: all but the seed and the run's own folder."""
        own = ["defaults", "run.dir", "run.seed"]
        if self.settings.get("run.init_from"):
            own.append("policy.weights" if "policy.weights" in self.settings else "policy.path")
        return {key: value for key, value in self.settings.items() if key not in own}

    def values(self, key: str) -> list[float]:
        return [value for line in self.lines if (value := line.get(key)) is not None]

    def evaluations_by_set(self) -> dict[str, list[Evaluation]]:
        names = dict.fromkeys(report["set"] for report in self.evaluations)
        return {name: [report for report in self.evaluations if report["set"] == name] for name in names}

    def recordings(self, place: str, suffix: str) -> list[Path]:
        found = self.folder.recordings(place).glob(f"episode_*{suffix}")
        return sorted(found, key=lambda path: (len(path.name), path.name))

    def transcripts(self, place: str, most: int) -> list[dict[str, Any]]:
        return [json.loads(path.read_text(encoding="utf-8")) for path in self.recordings(place, ".json")[:most]]


def _evaluation(folder: RunFolder, file: Path) -> Evaluation:
    place = file.relative_to(folder.path / "eval").with_suffix("")
    return read_versioned(file, EVALUATION_FORMAT) | {"set": place.parent.name, "place": str(place)}


def read_all(targets: Sequence[str]) -> list[RunSummary]:
    """Read runs, and all those in a sweep's folder. Each is named by the part of its path that no other shares."""
    folders = []
    for folder in (RunFolder(Path(target)) for target in targets):
        inside = [] if folder.is_run() else folder.inner_runs()
        folders += [RunFolder(path) for path in sorted(inside, key=lambda path: (len(path.name), path))] or [folder]
    paths = [folder.path.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [RunSummary.read(folder, str(path.relative_to(shared))) for folder, path in zip(folders, paths, strict=True)]


def by_experiment(runs: Sequence[RunSummary]) -> list[list[RunSummary]]:
    """Group the runs that differ in their seeds, and in nothing else."""
    groups: list[list[RunSummary]] = []
    for run in runs:
        for group in groups:
            seeds = [other.settings.get("run.seed") for other in group]
            if group[0].experiment == run.experiment and run.settings.get("run.seed") not in seeds:
                group.append(run)
                break
        else:
            groups.append([run])
    return groups
