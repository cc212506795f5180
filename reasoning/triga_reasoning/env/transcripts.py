"""Writing a judged conversation to a file that a person can read."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from triga.config.references import redact
from triga.results import files
from triga_envs.output import Nonessential
from triga_reasoning.env.episodes import Conversation, Judgement


class Transcripts:
    """The writer of an environment's transcripts. It leaves out the measures in `flags`."""

    def __init__(self, decode: Callable[[Any], Any], flags: Collection[str]) -> None:
        self._decode, self._flags = decode, flags
        self._writing = Nonessential("a transcript could not be kept")

    def keep(self, conversation: Conversation[Any], judgement: Judgement) -> None:
        if not conversation.record:
            return
        transcript = {
            "task": conversation.name,
            "prompt": self._decode(conversation.prompt.bare),
            "completion": conversation.text,
            **judgement.transcript,
            "success": judgement.success,
            "reward": None if judgement.failed else conversation.reward + judgement.reward,
            **{name: value for name, value in judgement.measures.items() if name not in self._flags},
            "cut_off": conversation.cut_off,
        }
        with self._writing.attempt():
            text = files.to_json(_redacted(transcript), indent=1, ensure_ascii=False)
            files.write_atomically(Path(f"{conversation.record}.json"), f"{text}\n")


def _redacted(value: Any) -> Any:
    """An error from a tool, a judge or a harness may quote a key that it was given."""
    if isinstance(value, dict):
        return {key: _redacted(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return redact(value) if isinstance(value, str) else value
