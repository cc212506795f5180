"""Copies of the metrics for TensorBoard and wandb."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from typing import Any

from triga.config import Config
from triga.folder import RunFolder
from triga_envs.errors import Stopped, UserError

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
            config=asdict(config),
            settings=wandb.Settings(console="off", quiet=True),
        )
    except wandb.Error as error:
        raise UserError(
            f"log.wandb=true, but wandb did not start: {error}\nWANDB_MODE=offline needs no account."
        ) from None
    run.define_metric("*", step_metric="step")  # wandb's own step cannot go back, as a resumed run's does
    try:  # not `with run`, which prints a traceback
        yield run.log
    finally:
        run.finish(exit_code=int(not isinstance(sys.exception(), Stopped | None)))


@contextmanager
def trackers(config: Config, folder: RunFolder) -> Iterator[Tracker]:
    """One function that feeds all that `log` switches on."""
    with ExitStack() as stack:
        chosen = []
        if config.log.tensorboard:
            chosen.append(stack.enter_context(_tensorboard(folder)))
        if config.log.wandb:
            chosen.append(stack.enter_context(_wandb(config, folder)))

        def track(metrics: dict[str, Any]) -> None:
            for tracker in chosen:
                tracker({name: value for name, value in metrics.items() if value is not None})

        yield track
