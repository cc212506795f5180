"""Conversations as an `Env`: a prompt is the observation, and a completion the action."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np

from triga.results import files
from triga_envs import End, Packed, Spec, Starts, Step
from triga_envs.output import Nonessential
from triga_envs.protocol import Obs
from triga_reasoning.env.protocol import Reply, Response

if TYPE_CHECKING:
    from triga_reasoning.env.prompts import Prompts, TokenizedPrompt

State = TypeVar("State")


@dataclass
class Conversation(Generic[State]):
    """One episode of a language model, as far as it has come."""

    name: str
    state: State
    """Whatever answers and judges it: a problem, or a user's environment."""
    prompt: "TokenizedPrompt"
    """The conversation so far, up to the model's newest turn."""
    images: tuple[bytes, ...] = ()
    record: str | None = None
    """The path of its transcript without the suffix, if one is to be kept."""
    evaluation: bool = False
    turns: int = 0
    written: list[int] = field(default_factory=list)
    """The tokens that the model wrote."""
    text: str = ""
    """All the text that came after the first prompt."""
    raw_text: str = ""
    """The same, with its special tokens."""
    replies: list[str] = field(default_factory=list)
    reward: float = 0.0
    """The sum of its turns' rewards."""
    is_over: bool = False
    cut_off: bool = False
    """Whether its last reply, or the whole of it, ran out of tokens."""


class Judgement(NamedTuple):
    """How a conversation that has ended went."""

    reward: float
    """It is added to the reward of the last turn."""
    success: bool
    measures: dict[str, float]
    """Figures to log, with one for each name in `Conversations.FLAGS`."""
    transcript: dict[str, Any]
    """Further entries for its transcript."""


class Conversations(ABC, Generic[State]):
    """The base of the environments in which a language model talks.

    Each turn is one decision. A response joins the next prompt, and so is never an action, nor in any loss.
    """

    FLAGS: ClassVar[tuple[str, ...]] = ()
    """The measures that are true or false of every episode."""
    restarts = 0
    spec: Spec

    def __init__(self, prompts: "Prompts", turns: int, *, has_images: bool = False) -> None:
        self._prompts, self._turns, self._has_images = prompts, turns, has_images
        self._tokenizer = prompts.vocabulary.tokenizer
        self._conversations: dict[int, Conversation[State]] = {}
        self._transcripts = Nonessential("a transcript could not be kept")

    @abstractmethod
    async def _begin(self, task: int, seed: int, evaluation: bool) -> Conversation[State]: ...

    @abstractmethod
    async def _respond(self, conversation: Conversation[State], reply: Reply) -> Response: ...

    @abstractmethod
    async def _judge(self, ended: Sequence[Conversation[State]]) -> list[Judgement]: ...

    async def reset(self, slots: np.ndarray, starts: Starts) -> Obs:
        tasks = zip(starts.task.tolist(), starts.seed.tolist(), strict=True)
        begun = await asyncio.gather(*(self._begin(task, seed, starts.evaluation) for task, seed in tasks))
        for slot, conversation in zip(slots.tolist(), begun, strict=True):
            conversation.record, conversation.evaluation = starts.record.get(slot), starts.evaluation
            self._conversations[slot] = conversation
        return self._observe(slots)

    async def step(self, slots: np.ndarray, chunks: Packed) -> Step:
        conversations = [self._conversations[slot] for slot in slots]
        turn_rewards = np.array(await asyncio.gather(*map(self._turn, conversations, chunks.rows())), float)
        over = np.array([conversation.is_over for conversation in conversations])
        ended = [conversation for conversation in conversations if conversation.is_over]
        judgements = await self._judge(ended) if ended else []
        for conversation, judgement in zip(ended, judgements, strict=True):
            self._keep_transcript(conversation, judgement)

        def column(values: Sequence[Any], otherwise: float | bool) -> np.ndarray:
            """Spread the values of the episodes that ended over the slots."""
            spread = np.full(len(slots), otherwise)
            spread[over] = values
            return spread

        measures = {
            "length": np.array([len(conversation.written) for conversation in conversations]),
            "cut_off": column([conversation.cut_off for conversation in ended], False),
        }
        for name in dict.fromkeys([*self.FLAGS, *(name for each in judgements for name in each.measures)]):
            absent = False if name in self.FLAGS else np.nan
            measures[name] = column([each.measures.get(name, absent) for each in judgements], absent)
        if self._turns > 1:
            measures["turns"] = np.array([conversation.turns for conversation in conversations])
        return Step(
            obs=self._observe(slots[~over]),
            rewards=(turn_rewards + column([each.reward for each in judgements], 0.0))[:, None],
            executed=np.ones(len(slots), dtype=np.int64),
            end=np.where(over, End.TERMINATED, End.OPEN),  # also when cut off: there is nothing to bootstrap
            success=column([each.success for each in judgements], False),
            measures=measures,
        )

    def _observe(self, slots: np.ndarray) -> Obs:
        from triga_reasoning.model.images import pack

        conversations = [self._conversations[slot] for slot in slots]
        columns = {"prompt": [conversation.prompt.ids for conversation in conversations]}
        if self._has_images:
            columns["bare_prompt"] = [conversation.prompt.bare for conversation in conversations]
            columns["images"] = [pack(conversation.images) for conversation in conversations]
        return {name: Packed.of(rows) for name, rows in columns.items() if rows}

    async def _turn(self, conversation: Conversation[State], ids: np.ndarray) -> float:
        """Take one completion, and return its reward. The response to it joins the prompt, or the episode is over."""
        reply = self._read_reply(conversation, ids)
        messages, reward, done = await self._respond(conversation, reply)
        conversation.reward += reward
        if not done and not reply.is_last:
            between = self._prompts.after_reply(messages, int(ids[-1]))
            longer = conversation.prompt.followed_by(ids, between)
            if len(longer.ids) <= self._prompts.max_later_tokens:
                conversation.prompt = longer
                self._add_text(conversation, between)
                return reward
        conversation.is_over = True
        conversation.cut_off = reply.cut_off or not (done or reply.is_last)
        return reward

    def _read_reply(self, conversation: Conversation[State], ids: np.ndarray) -> Reply:
        vocabulary = self._prompts.vocabulary
        has_stop_token = int(ids[-1]) in vocabulary.stop_ids
        # Some chat templates open the <think> block themselves.
        is_thinking = self._tokenizer.decode(conversation.prompt.ids[-8:]).rstrip().endswith("<think>")
        text = self._add_text(conversation, ids[:-1] if has_stop_token else ids)
        conversation.replies.append(f"<think>{text}" if is_thinking else text)
        conversation.turns += 1
        conversation.written += ids.tolist()
        reply = Reply(conversation.replies[-1])
        reply.cut_off = not has_stop_token and not self._prompts.stop_strings.found(ids.tolist())
        reply.is_last = conversation.turns >= self._turns or int(ids[-1]) in vocabulary.placeholders
        return reply

    def _add_text(self, conversation: Conversation[State], ids: np.ndarray) -> str:
        """Add tokens to a conversation's text. Return them with their special tokens, such as <think>."""
        raw_text = self._tokenizer.decode(ids, skip_special_tokens=False)
        conversation.text += self._tokenizer.decode(ids, skip_special_tokens=True)
        conversation.raw_text += raw_text
        return raw_text

    def _keep_transcript(self, conversation: Conversation[State], judgement: Judgement) -> None:
        if not conversation.record:
            return
        transcript = {
            "task": conversation.name,
            "prompt": self._tokenizer.decode(conversation.prompt.bare),
            "completion": conversation.text,
            **judgement.transcript,
            "success": judgement.success,
            "reward": conversation.reward + judgement.reward,
            **{name: value for name, value in judgement.measures.items() if name not in self.FLAGS},
            "cut_off": conversation.cut_off,
        }
        with self._transcripts.attempt():
            text = files.to_json(transcript, indent=1, ensure_ascii=False)
            files.write_atomically(Path(f"{conversation.record}.json"), f"{text}\n")


def partitions_of(slots: int, width: int = 1) -> list[range]:
    """Return `Spec.partitions` for conversations that go on `width` at a time. Slots left over are not used."""
    return [range(first, first + width) for first in range(0, slots - width + 1, width)] or [range(slots)]
