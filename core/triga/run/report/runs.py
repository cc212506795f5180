"""What a report reads of a run's folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from triga.config.overrides import flatten
from triga.run.files import read_versioned
from triga.run.folder import EVALUATION_FORMAT, RunFolder
from triga_envs import UserError


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    settings: dict[str, Any]
    lines: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    """The run's first evaluation, and its last if that is another."""
    changes: list[dict[str, Any]]
    """Each setting or file that a resume changed: its `step`, `key`, `before` and `after`."""

    @classmethod
    def read(cls, folder: RunFolder, name: str) -> "Run":
        if not folder.is_run():
            raise UserError(f"{folder.path} is not a run's folder.")
        changes = folder.identity().get("changes", [])
        try:
            settings = flatten(
                yaml.load(folder.config_file.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            )
        except (OSError, yaml.YAMLError, AttributeError) as error:
            raise UserError(f"{folder.config_file} is damaged or missing: {error}") from None
        files = folder.evaluations()
        ends = [read_versioned(file, EVALUATION_FORMAT) for file in files[:1] + files[1:][-1:]]
        return cls(name, folder, settings, folder.metrics(), ends, changes)

    def values(self, key: str) -> list[float]:
        return [line[key] for line in self.lines if line.get(key) is not None]

    def recordings(self, step: int, suffix: str) -> list[Path]:
        found = self.folder.recordings(f"step_{step}").glob(f"episode_*{suffix}")
        return sorted(found, key=lambda path: (len(path.name), path.name))

    def transcripts(self, step: int) -> list[dict[str, Any]]:
        return [json.loads(path.read_text(encoding="utf-8")) for path in self.recordings(step, ".json")]
