"""What a multi-turn text environment is. A user's class needs these two methods, and need not import anything."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from triga_reasoning.data.problem import Message


class Reply(str):
    """What the model wrote in one turn, without its stop token."""

    cut_off: bool
    """Whether it ran into `rollout.max_new_tokens`."""
    is_last: bool
    """Whether the episode ends after it, whatever the environment says."""


class Response(NamedTuple):
    """What `step` returns. A plain tuple will do."""

    messages: Sequence[Message]
    """What the model reads next. A user's environment may also give a string, for one message by the user."""
    reward: float
    done: bool


class TextEnv(Protocol):
    """One episode of a conversation, with whatever state it needs. Either method may be `async`.

    It may also have a `success` attribute, an `info` dictionary of numbers to log, and a `close` method.
    """

    def reset(self, task: dict[str, Any]) -> str | Sequence[Message]:
        """Return the first messages. `task` has a `seed`, and the columns of a row if there is data."""
        ...

    def step(self, reply: Reply) -> Response: ...
