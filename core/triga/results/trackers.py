"""Copies of the metrics for TensorBoard and wandb."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from triga.config import Config
from triga.results.folder import RunFolder
from triga_envs.errors import Stopped, UserError
from triga_envs.output import Nonessential

Tracker = Callable[[dict[str, Any]], None]


@contextmanager
def _tensorboard(folder: RunFolder) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    latest = folder.latest()
    # purge_step hides the points that a killed run wrote after its last checkpoint.
    with SummaryWriter(str(folder.path / "tensorboard"), purge_step=0 if latest is None else latest + 1) as writer:

        def track(metrics: dict[str, Any]) -> None:
            for name in metrics.keys() - {"step"}:
                writer.add_scalar(name, metrics[name], metrics["step"])
            writer.flush()

        yield track


@contextmanager
def _wandb(config: Config, folder: RunFolder) -> Iterator[Tracker]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    try:
        run = wandb.init(
            project=config.log.project,
            name=folder.path.name,
            id=folder.identity()["id"],
            resume="allow",
            dir=folder.path,
            config=config.as_written(),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise UserError(f"it did not start: {error}\nWANDB_MODE=offline needs no account.") from None
    run.define_metric("*", step_metric="step")  # wandb's own step cannot go back, as a resumed run's does
    try:  # not `with run`, which prints a traceback
        yield run.log
    finally:
        run.finish(exit_code=int(not isinstance(sys.exception(), Stopped | None)))


def chosen(config: Config, folder: RunFolder) -> Iterator[AbstractContextManager[Tracker]]:
    """Yield the trackers that `log` switches on."""
    if config.log.tensorboard:
        yield _nonessential("TensorBoard", _tensorboard(folder))
    if config.log.wandb:
        yield _nonessential("wandb", _wandb(config, folder))


@contextmanager
def _nonessential(name: str, tracker: AbstractContextManager[Tracker]) -> Iterator[Tracker]:
    """Wrap a tracker so that it cannot end the run.

    A tracker that fails to start, to write or to close costs a warning, and the run goes on.
    """
    guard, started = Nonessential(f"the metrics could not be copied to {name}"), None
    with guard.attempt():
        started = tracker.__enter__()

    def track(metrics: dict[str, Any]) -> None:
        if started is not None:
            with guard.attempt():
                started({key: value for key, value in metrics.items() if value is not None})

    try:
        yield track
    finally:
        if started is not None:
            ending = sys.exc_info()
            with guard.attempt():
                tracker.__exit__(*ending)
