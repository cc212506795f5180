"""Running each side of a row in a process of its own, so that no failure or leftover memory reaches another."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gpu.job import Job
from gpu.table import Failure, Row

BENCHMARKS = Path(__file__).resolve().parents[1]
OUR_PYTHON = Path(sys.executable)
STOCK_PYTHON = BENCHMARKS.parent / ".venv-peers/bin/python"


@dataclass
class Driver:
    folder: Path
    """A temporary folder for the models and the jobs' files."""
    logs: Path
    tiny: bool
    overrides: list[str]
    limit_s: float
    """The seconds that one process may take, with its loading and compiling."""
    failures: dict[str, Failure] = field(default_factory=dict)
    """The processes that have failed so far, by label."""

    def measure(self, name: str, row: Row) -> tuple[float | Failure, float | Failure | None]:
        """Return Triga's figure and the stock one, which is None if the row has no stock side."""
        if not self._write_model(row.model):
            return Failure("its model could not be written", ""), None
        ours = self._measure_side(f"{name}.ours", OUR_PYTHON, row.ours, row)
        if row.stock is None:
            return ours, None
        return ours, self._measure_side(f"{name}.stock", STOCK_PYTHON, row.stock, row)

    def _write_model(self, model: str) -> bool:
        """Write the model when the first row needs it, and return whether it is whole."""
        label = f"{model}.checkpoint"
        if not (self.folder / model).exists():
            (self.folder / model).mkdir()
            self._run(label, OUR_PYTHON, f"checkpoints:{model}", model, {})
        return label not in self.failures

    def _measure_side(self, label: str, python: Path, entry_point: str, row: Row) -> float | Failure:
        result = self._run(label, python, entry_point, row.model, row.arguments)
        return result if isinstance(result, Failure) else row.figure(*result)

    def _run(self, label: str, python: Path, entry_point: str, model: str, arguments: dict[str, int]) -> Any:
        """Return what the function returned, or else a `Failure`."""
        log = self.logs / f"{label}.log"
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            job = Job(str(self.folder / model), scratch, self.tiny, self.overrides, arguments)
            command = [str(python), "-u", "-m", "gpu.job", entry_point, json.dumps(asdict(job))]
            reason = self._execute(command, log)
            if reason is None and job.result_file.exists():
                return json.loads(job.result_file.read_text())
        self.failures[label] = Failure(reason or "no result", log.read_text(errors="replace"))
        return self.failures[label]

    def _execute(self, command: list[str], log: Path) -> str | None:
        """Run the command to its end or to the time limit. Return why it failed, or None if it did not."""
        with log.open("w") as output:
            try:
                process = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    env=self._environment(),
                    start_new_session=True,
                )
            except OSError as error:
                return f"{command[0]} could not be started ({error.strerror})"
        try:
            status = process.wait(self.limit_s)
        except subprocess.TimeoutExpired:
            return f"over the limit of {self.limit_s:g} s"
        finally:
            # The group also holds the job's own children, such as the compiler's workers.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return f"exit status {status}" if status else None

    def _environment(self) -> dict[str, str]:
        search_path = filter(None, [str(BENCHMARKS), os.environ.get("PYTHONPATH")])
        variables = {"PYTHONPATH": os.pathsep.join(search_path), "HF_HUB_DISABLE_TELEMETRY": "1"}
        # With several GPUs in sight, TRL would spread its batch over them all.
        first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        variables["CUDA_VISIBLE_DEVICES"] = "" if self.tiny else first_gpu
        return os.environ | variables
