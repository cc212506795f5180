"""The tasks of an environment that the user has written: the rows of any data, or else only seeds."""

import copy
import json
import logging
from typing import Any

from triga_envs import Spec
from triga_reasoning.config.text import OwnEnvConfig, TextConfig
from triga_reasoning.env import held_out as keeping_apart

log = logging.getLogger("triga.text")

_EVAL_SEEDS = 100


def _identity(row: dict[str, Any]) -> str:
    return json.dumps(row, sort_keys=True, default=repr)


class Tasks:
    """The rows as they are, whatever their columns, with those that are evaluated on kept out of training."""

    def __init__(self, settings: OwnEnvConfig, config: TextConfig, *, evaluation_only: bool) -> None:
        train, held_out = config.data.raw_rows(held_out_only=evaluation_only, allow=config.run.allow)
        evaluated = [*held_out]
        for each in () if evaluation_only else keeping_apart.text_sets(config):
            evaluated += each.data.raw_rows(held_out_only=True, allow=config.run.allow)[1]
        identities = {_identity(row) for _, row in evaluated}
        unshared = [(name, row) for name, row in train if _identity(row) not in identities]
        overlap = keeping_apart.resolve(config, len(train) - len(unshared), len(train))
        train = unshared if overlap.leaves_out else train
        if train and not held_out and config.run.eval_every:
            log.warning("data.eval is unset, so nothing will be evaluated.")
        self._rows = [*train, *held_out] or [(settings.id.rpartition(":")[2], {})]
        has_rows = bool(train or held_out)
        self.spec = Spec(
            tasks=[name for name, _ in self._rows],
            train=range(len(train) if has_rows else 1),
            eval=range(len(train), len(self._rows)),
            eval_episodes=len(held_out) if has_rows else _EVAL_SEEDS,
            shapes={"prompt": ()},
            held_out=overlap.is_held_out,
            mixture=config.data.mixture([name for name, _ in train]),
        )

    def draw(self, task: int, seed: int) -> tuple[str, dict[str, Any]]:
        """Return an episode's name, and a copy of its row, with a `seed`."""
        name, columns = self._rows[task]
        seed = int(columns["seed"]) if str(columns.get("seed")).isdecimal() else seed
        return f"{name}, seed {seed}", copy.deepcopy(columns) | {"seed": seed}
