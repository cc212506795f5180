"""Instructions from a user's file, in place of a simulator's own wording."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from triga_envs.errors import UserError


@dataclass(frozen=True)
class Instructions:
    """The texts of an `env.instructions` file, which either names each text's task or only numbers the texts."""

    file: str
    named: Mapping[str, str]
    numbered: Sequence[str] = ()

    def of(self, tasks: Sequence[str]) -> list[str]:
        """Return the text for each of a simulator's tasks."""
        if self.numbered:
            if len(self.numbered) != len(tasks):
                raise UserError(
                    f"env.instructions={self.file} numbers {len(self.numbered)} texts and names no task, but env.id "
                    f"has {len(tasks)} tasks. Give each row a task_name, such as {tasks[0]}."
                )
            return list(self.numbered)
        texts = {_plain(name): text for name, text in self.named.items()}
        if missing := [task for task in tasks if _plain(task) not in texts]:
            raise UserError(
                f"env.instructions={self.file} has no text for {len(missing)} of the {len(tasks)} tasks, such as "
                f"{missing[0]}. It names: {', '.join(list(self.named)[:3])}{', ...' if len(self.named) > 3 else '.'}"
            )
        return [texts[_plain(task)] for task in tasks]


def _plain(task: str) -> str:
    """Return a task's name without its version or punctuation, so that `Door_Open-v2` is `door-open-v3`."""
    return re.sub(r"-v\d+$|[\W_]", "", task.lower())
