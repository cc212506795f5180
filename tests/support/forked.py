"""The `triga` command in a process group of its own, forked from one that has already imported torch."""

import multiprocessing
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from triga.results.folder import RunFolder

FAULTY = Path(__file__).with_name("faulty.py")
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["forked_imports"])


def _command(arguments, variables, pipe, cwd, closed):
    os.setsid()
    os.environ.update(variables)
    os.chdir(cwd)
    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(pipe.fileno(), descriptor)
        stream = os.close(descriptor) if name in closed else open(descriptor, "w", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)  # as a new Python would have them
        setattr(sys, f"__{name}__", stream)
    pipe.close()
    from triga import cli

    sys.argv = ["triga", *arguments]
    sys.exit(cli.command())


def faulty(recipe):
    """The settings that put `faulty.py` into the `robot` or the `text` recipe."""
    return "env.faulty=true" if recipe.stem == "robot" else f"reward.function={FAULTY}:reward"


class Forked:
    """Its stdout and stderr go into one pipe, as under `2>&1 | tee`."""

    def __init__(self, *arguments, env=(), cwd=".", closed=()):
        self._pipe, theirs = _CONTEXT.Pipe(duplex=False)
        os.set_blocking(self._pipe.fileno(), False)
        self.output, self._reading = "", True
        self.folder = next((RunFolder(Path(str(a)[8:])) for a in arguments if str(a).startswith("run.dir=")), None)
        arguments = (list(map(str, arguments)), dict(env), theirs, Path(cwd).resolve(), closed)
        self.process = _CONTEXT.Process(target=_command, args=arguments)
        tests = os.pathsep.join(filter(None, [str(FAULTY.parent), os.environ.get("PYTHONPATH")]))
        before, os.environ["PYTHONPATH"] = os.environ.get("PYTHONPATH", ""), tests  # for the server's imports
        self.process.start()
        os.environ["PYTHONPATH"] = before
        theirs.close()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()
        self.break_pipe()

    def _read(self):
        while True:
            last = not self._reading
            with suppress(BlockingIOError):
                self.output += os.read(self._pipe.fileno(), 2**20).decode(errors="replace")
            if last:
                return
            time.sleep(0.005)

    def break_pipe(self):
        self._reading = False
        self._reader.join()
        self._pipe.close()

    def until(self, condition, seconds=120):
        """Return whether the condition came true before the command ended."""
        deadline = time.monotonic() + seconds
        while not condition() and self.process.is_alive():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.005)
        return bool(condition())

    def until_step(self, step):
        return self.until(lambda: any(line["step"] >= step for line in self.folder.metrics()))

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def fill_disk(self):
        """From now on, no file can be written past its first 500 bytes."""
        with suppress(psutil.NoSuchProcess):
            psutil.Process(self.process.pid).rlimit(psutil.RLIMIT_FSIZE, (500, 500))

    def wait(self, seconds=120):
        """Return the exit status."""
        self.until(lambda: False, seconds)
        self.break_pipe()
        return self.process.exitcode


def run(*arguments, **options):
    """Return the exit status and the output."""
    with Forked(*arguments, **options) as job:
        return job.wait(), job.output
