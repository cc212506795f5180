"""Conversations as an `Env`: a prompt is the observation, and a completion the action."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Generic

import numpy as np

from triga import UserError
from triga.rollout.link import RunLink
from triga_envs import End, Packed, Spec, Starts, Step
from triga_envs.protocol import LateRewards, Obs, one_slot_each
from triga_reasoning.config.text import TextConfig
from triga_reasoning.env.episodes import Conversation, Judgement, State
from triga_reasoning.env.protocol import Reply, Response
from triga_reasoning.env.reward_functions import Completion
from triga_reasoning.env.rewards import Reward, Rewards
from triga_reasoning.env.transcripts import Transcripts

if TYPE_CHECKING:
    from triga_reasoning.model.tool_calls import ToolCall


class Conversations(ABC, Generic[State]):
    """The base of the environments in which a language model talks.

    Each turn is one decision. A response joins the next prompt, and so is never an action, nor in any loss.
    """

    FLAGS: ClassVar[tuple[str, ...]] = ()
    """The measures that are true or false of every episode."""
    restarts = 0
    spec: Spec

    def __init__(self, config: TextConfig, rewards: Rewards) -> None:
        # These are slow to import, and a subclass's own mistakes should show at once.
        from triga_reasoning.env.prompts import Prompts
        from triga_reasoning.env.tools import Tools

        self._config, self._rewards, self._turns = config, rewards, config.rollout.turns
        self.link: RunLink = rewards.link
        self._tools = Tools(config.tools, config.rollout)
        self._prompts = Prompts(config, self._tools.schemas)
        self._tokenizer, self._has_images = self._prompts.vocabulary.tokenizer, False
        self._conversations: dict[int, Conversation[State]] = {}
        self._judges_groups = rewards.takes_lists and config.rollout.group_size > 1 and not config.rollout.horizon
        self._awaiting_group: dict[int, list[Conversation[State]]] = defaultdict(list)
        """Where a reward function may compare a group's episodes, those that have ended before the rest."""
        self._transcripts = Transcripts(self._tokenizer.decode, self.FLAGS)

    @abstractmethod
    async def _begin(self, task: int, seed: int, evaluation: bool) -> Conversation[State]: ...

    @abstractmethod
    async def _judge(self, ended: Sequence[Conversation[State]]) -> list[Judgement]: ...

    async def _respond(self, conversation: Conversation[State], reply: Reply) -> Response:
        """Answer a reply that calls no tool. By default, that ends the episode."""
        return Response([], 0.0, done=True)

    async def reset(self, slots: np.ndarray, starts: Starts) -> Obs:
        tasks = zip(starts.task.tolist(), starts.seed.tolist(), strict=True)
        begun = await asyncio.gather(*(self._begin(task, seed, starts.evaluation) for task, seed in tasks))
        numbers = slots if starts.number is None else starts.number
        for slot, number, conversation in zip(slots.tolist(), numbers.tolist(), begun, strict=True):
            conversation.record, conversation.evaluation = starts.record.get(slot), starts.evaluation
            conversation.number, self._conversations[slot] = number, conversation
        return self._observe(slots)

    async def step(self, slots: np.ndarray, chunks: Packed) -> Step:
        conversations = [self._conversations[slot] for slot in slots]
        turn_rewards = np.array(await asyncio.gather(*map(self._turn, conversations, chunks.rows())), float)
        over = np.array([conversation.is_over for conversation in conversations])
        ended = [conversation for conversation in conversations if conversation.is_over]
        measures = {
            "length": np.array([len(conversation.written) for conversation in conversations]),
            "cut_off": np.array([conversation.cut_off for conversation in conversations]),
        }
        if self._turns > 1:
            measures["turns"] = np.array([conversation.turns for conversation in conversations])
        return Step(
            obs=self._observe(slots[~over]),
            rewards=turn_rewards[:, None],
            executed=np.ones(len(slots), dtype=np.int64),
            end=np.where(over, End.TERMINATED, End.OPEN),  # also when cut off: there is nothing to bootstrap
            success=np.zeros(len(slots), bool),
            measures=measures,
            late=await self._late_rewards(self._due(ended)),
        )

    async def demonstrate(self, slots: np.ndarray) -> tuple[Packed, Step]:
        raise UserError(f"env={self._config.env.name} has no expert.")

    async def close(self) -> None:
        self._rewards.close()

    def _limits(self, slots: int) -> dict[str, Any]:
        """Return the fields of its `Spec` that hold for any conversation."""
        longest = {"prompt": self._prompts.max_later_tokens}
        return {"longest": longest, "max_decisions": self._turns, "partitions": one_slot_each(slots)}

    def _unjudged(self) -> list[Conversation[State]]:
        waiting = [each for group in self._awaiting_group.values() for each in group]
        return [*waiting, *(each for each in self._conversations.values() if not each.is_over)]

    def _due(self, ended: list[Conversation[State]]) -> list[Conversation[State]]:
        """Return the episodes that are to be judged, now that these have ended."""
        if not (ended and self._judges_groups) or ended[0].evaluation or ended[0].is_demonstration:
            return ended
        size, due = self._config.rollout.group_size, list[Conversation[State]]()
        for conversation in ended:
            self._awaiting_group[group := conversation.number // size].append(conversation)
            due += self._awaiting_group.pop(group) if len(self._awaiting_group[group]) == size else ()
        return due

    async def _late_rewards(self, due: list[Conversation[State]]) -> LateRewards:
        due = sorted(due, key=lambda conversation: conversation.number)
        judgements = await self._judge(due) if due else []
        for conversation, judgement in zip(due, judgements, strict=True):
            judgement.measures.update(self._tools.measures(conversation.tool_use))
            self._transcripts.keep(conversation, judgement)
        names = dict.fromkeys(name for each in judgements for name in each.measures)
        return LateRewards(
            number=np.array([each.number for each in due], np.int64),
            reward=np.array([each.reward for each in judgements], float),
            success=np.array([each.success for each in judgements], bool),
            failed=np.array([each.failed for each in judgements], bool),
            measures={name: np.array([each.measures.get(name, np.nan) for each in judgements]) for name in names},
        )

    async def _reward(self, ended: Sequence[Conversation[State]], correct: Sequence[bool]) -> list[Reward]:
        """`correct` has the grader's verdicts."""
        completions = [
            Completion(
                replace(each.problem, images=()),  # They would only be copied to the reward's process.
                self._tokenizer.decode(each.first_prompt) if self._rewards.reads_prompts else "",
                each.text,
                each.raw_text,
                each.written,
                each.turns,
                each.cut_off,
                each.messages,
                each.tool_use.state if self._rewards.reads_tool_state else {},
                self._prompts.format_for(()).parse(each.replies[-1]).content if self._config.reward.judge else "",
                group=each.number // self._config.rollout.group_size,
                step=self.link.version,
            )
            for each in ended
        ]
        return await self._rewards(completions, correct)

    async def _judge_by_reports(
        self, ended: Sequence[Conversation[State]], reports: Sequence[tuple[Any, Any]]
    ) -> list[Judgement]:
        """Judge episodes of the user's own, which may each have reported a success, and a mapping of figures.

        A reward function may pay for mere form, so it decides success only by an `acc`, or if nothing else pays.
        """
        judgements, success_at = [], self._config.reward.success_at
        rewards = await self._reward(ended, [False] * len(ended))
        for conversation, (success, info), reward in zip(ended, reports, rewards, strict=True):
            if success is None and ("acc" in reward.details or not conversation.is_paid):
                success = reward.success
            elif success is None:
                success = success_at is not None and conversation.reward >= success_at
            entries = info.items() if isinstance(info, Mapping) else ()
            measures = {f"info/{key}": float(value) for key, value in entries if isinstance(value, Real | np.bool_)}
            transcript = {"replies": conversation.replies} | ({"details": reward.details} if reward.details else {})
            judgements.append(
                Judgement(reward.total, bool(success), measures | reward.measures, transcript, reward.failed)
            )
        return judgements

    def _observe(self, slots: np.ndarray) -> Obs:
        from triga_reasoning.model.images import pack

        conversations = [self._conversations[slot] for slot in slots]
        columns = {"prompt": [conversation.prompt.ids for conversation in conversations]}
        if self._has_images:
            columns["bare_prompt"] = [conversation.prompt.bare for conversation in conversations]
            columns["images"] = [pack(conversation.problem.images) for conversation in conversations]
        return {name: Packed.of(rows) for name, rows in columns.items() if rows}

    async def _turn(self, conversation: Conversation[State], ids: np.ndarray) -> float:
        """Take one completion, and return its reward. The response to it joins the prompt, or the episode is over."""
        reply = self._read_reply(conversation, ids)
        if calls := self._read_calls(conversation, reply):
            messages, reward, done = await self._run_tools(conversation, calls)
        else:
            messages, reward, done = await self._respond(conversation, reply)
        conversation.reward += reward
        done = done or not math.isfinite(reward)  # The collector ends such an episode.
        if not done and not reply.is_last:
            between = self._prompts.after_reply(conversation.messages[-1], messages, int(ids[-1]))
            longer = conversation.prompt.followed_by(ids, between)
            if len(longer.ids) <= self._prompts.max_later_tokens:
                conversation.prompt = longer
                conversation.messages += messages
                self._add_text(conversation, between)
                return reward
        conversation.is_over = True
        conversation.cut_off = reply.cut_off or not (done or reply.is_last)
        return reward

    def _read_reply(self, conversation: Conversation[State], ids: np.ndarray) -> Reply:
        vocabulary, before = self._prompts.vocabulary, len(conversation.text)
        has_stop_token = int(ids[-1]) in vocabulary.stop_ids
        text = self._add_text(conversation, ids[:-1] if has_stop_token else ids)
        conversation.replies.append(vocabulary.opened_thoughts(conversation.prompt.ids) + text)
        conversation.messages.append({"role": "assistant", "content": conversation.text[before:]})
        conversation.turns += 1
        conversation.written += ids.tolist()
        reply = Reply(conversation.replies[-1])
        reply.cut_off = not has_stop_token and not self._prompts.stop_strings.found(ids.tolist())
        reply.is_last = conversation.turns >= self._turns or int(ids[-1]) in vocabulary.placeholders
        return reply

    def _read_calls(self, conversation: Conversation[State], reply: Reply) -> list["ToolCall"]:
        """Return the calls that are to run, and note them in the reply's message."""
        if not self._tools.schemas or reply.cut_off or reply.is_last or self._config.algorithm.imitates:
            return []
        content, reasoning, calls = self._prompts.tool_format.parse(reply, self._tools.schemas)
        if calls:
            entries = [call.as_written(len(conversation.messages) + index) for index, call in enumerate(calls)]
            message = {"role": "assistant", "content": content, "tool_calls": entries}
            conversation.messages[-1] = message | ({"reasoning_content": reasoning} if reasoning else {})
        return calls

    async def _run_tools(self, conversation: Conversation[State], calls: Sequence["ToolCall"]) -> Response:
        results = zip(
            conversation.messages[-1]["tool_calls"], await self._tools.answer(calls, conversation.tool_use), strict=True
        )
        messages = [
            {"role": "tool", "name": entry["function"]["name"], "tool_call_id": entry["id"], "content": result}
            for entry, result in results
        ]
        return Response(messages, 0.0, done=False)

    def _add_text(self, conversation: Conversation[State], ids: np.ndarray) -> str:
        """Add tokens to a conversation's text. Return them with their special tokens, such as <think>."""
        raw_text = self._tokenizer.decode(ids, skip_special_tokens=False)
        conversation.text += self._tokenizer.decode(ids, skip_special_tokens=True)
        conversation.raw_text += raw_text
        return raw_text
