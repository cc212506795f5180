"""Keeping the rows that a run is evaluated on out of its training."""

import logging
from typing import NamedTuple

from triga.config import eval_sets
from triga_reasoning.config.text import TextConfig

log = logging.getLogger("triga.problems")


class Overlap(NamedTuple):
    """What follows from training rows that are also evaluated on."""

    leaves_out: bool
    """Whether the training rows that are also evaluated on are to be left out."""
    is_held_out: bool
    """Whether the evaluation then has no row that is trained on."""


def text_sets(config: TextConfig) -> list[TextConfig]:
    """Return the settings of those `eval.sets` that have rows of their own, in the run's kind of environment."""
    sets = (each for each in eval_sets.configs(config).values() if isinstance(each, TextConfig))
    return [each for each in sets if each.data != config.data and each.env.name == config.env.name]


def resolve(config: TextConfig, shared: int, total: int) -> Overlap:
    """Decide what comes of it that `shared` of the `total` training rows are also evaluated on."""
    if "train_on_eval" in config.run.allow:
        return Overlap(False, is_held_out=bool(total) and not shared)
    if not config.trains:
        # A run that is given other rows to be evaluated on has not kept those out.
        return Overlap(False, is_held_out=not (shared and config.is_stored and "data.eval" in config.given))
    if shared and shared == total:
        config.run.refuse_unless("train_on_eval", f"all {total} rows of data.train are also rows to evaluate on.")
    if shared:
        log.warning(f"{shared} of the {total} rows of data.train are also evaluated on, and are left out of training.")
    return Overlap(True, is_held_out=True)
