"""What the driver tells a child process, and how the child runs it. This file runs in both venvs.

usage: python -m gpu.job MODULE:FUNCTION JOB_AS_JSON
"""

import importlib
import json
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Job:
    model: str
    """The folder of the random checkpoint."""
    scratch: str
    """An empty folder, which is removed when the job ends."""
    tiny: bool
    """Whether to rehearse on a CPU, with tiny sizes."""
    overrides: list[str]
    """The user's settings for Triga's side."""
    arguments: dict[str, int]
    """The keyword arguments of the function that is run."""

    @property
    def device(self) -> str:
        return "cpu" if self.tiny else "cuda"

    @property
    def result_file(self) -> Path:
        return Path(self.scratch, "result.json")

    def size(self, full: int, *, tiny: int) -> int:
        """Return the full size, which a rehearsal caps at `tiny`."""
        return min(full, tiny) if self.tiny else full


def main() -> None:
    entry_point, serialized = sys.argv[1:]
    module, function = entry_point.split(":")
    job = Job(**json.loads(serialized))
    run = getattr(importlib.import_module(f"gpu.{module}"), function)
    result = run(job, **job.arguments)
    job.result_file.write_text(json.dumps(result))


if __name__ == "__main__":
    main()
