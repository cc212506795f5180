"""`env=problems`: a row's question is the prompt, any tools respond, and the grader or a user's function rewards."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from triga_envs import Packed, Spec, Step, UserError
from triga_envs.protocol import one_slot_each
from triga_reasoning import grader
from triga_reasoning.config.text import TextConfig
from triga_reasoning.data import Problem
from triga_reasoning.data.sequences import Joined
from triga_reasoning.env import held_out as keeping_apart
from triga_reasoning.env.conversations import Conversations
from triga_reasoning.env.episodes import Conversation, Judgement
from triga_reasoning.env.problem_sets import LoadedSet, MappedSet
from triga_reasoning.env.rewards import GRADER, Reward, Rewards
from triga_reasoning.grader import places

if TYPE_CHECKING:
    from triga_reasoning.env.prompts import TokenizedPrompt

log = logging.getLogger("triga.problems")

_FAULTS = {"grader_timeouts": "timeout", "grader_errors": "error"}
_SHOWN_CHARACTERS = 300
_FEWEST_TO_JUDGE = 32
"""The completions that must all earn 0 before a warning says so, unless there are fewer slots."""


LaterTurns = list[tuple[Problem, "TokenizedPrompt"]]
"""When a conversation is imitated, the assistant's turns that are still to come."""


class Problems(Conversations[LaterTurns]):
    """The environment in which a language model answers the problems of a data set.

    An episode has one turn, and one more after each that calls a tool.
    """

    FLAGS = ("no_answer", *_FAULTS)

    def __init__(self, config: TextConfig, slots: int, *, evaluation_only: bool = False) -> None:
        reward = config.reward
        rewards, self._place = Rewards(config), reward.answer
        self._imitates, self._uses_grader = config.algorithm.imitates, GRADER in config.reward_parts
        self._grader = grader.Grader(reward.grader_timeout_s, reward.grader_memory_mb)
        reading: dict[str, Any] = {"graded": self._uses_grader, "imitated": self._imitates, "allow": config.run.allow}
        mapped = None if evaluation_only else config.data.map(**reading)
        rows = config.data.load(held_out_only=evaluation_only or mapped is not None, **reading)
        if evaluation_only and not rows:
            raise UserError("there are no held-out problems. Set its data.eval.")
        if "data.eval" not in rows and config.run.eval_every:
            log.warning("data.eval is unset, so nothing will be evaluated.")
        if rows:
            rewards.check(next(iter(rows.values()))[0])

        evaluated = [*rows.get("data.eval", ())]
        for each in () if evaluation_only else keeping_apart.text_sets(config):
            evaluated += each.data.load(held_out_only=True, **reading).get("data.eval", ())
        identities, train = {problem.identity for problem in evaluated}, rows.get("data.train", [])
        examples, repeated = mapped.check(evaluated) if mapped else ([], [])
        shared = len(repeated) + sum(problem.identity in identities for problem in train)
        overlap = keeping_apart.resolve(config, shared, len(mapped or train))
        withheld = identities if overlap.leaves_out else set()

        super().__init__(config, rewards)
        prompts = self._prompts
        self._train: MappedSet | LoadedSet
        if mapped:
            self._train = MappedSet(mapped, prompts, examples, withheld)
        else:
            self._train = LoadedSet("data.train", [each for each in train if each.identity not in withheld], prompts)
        self._held_out = LoadedSet("data.eval", rows.get("data.eval", []), prompts)
        self._has_images = self._train.may_have_images or self._held_out.may_have_images
        checked = [problem for problem, _ in (*self._train.checked, *self._held_out.checked)]
        self._rewards.check(checked[0])
        self.spec = replace(self._spec(checked, slots), held_out=overlap.is_held_out)
        self._slots = slots
        self._has_seen_training = config.algorithm.family != "policy gradient"  # Only there do first rewards matter.
        self._first_results: list[tuple[Conversation[LaterTurns], grader.Verdict, Reward]] = []

    def _spec(self, checked: Sequence[Problem], slots: int) -> Spec:
        train, held_out = self._train, self._held_out
        count = len(train.names)
        firsts = enumerate(held_out.originals())
        return Spec(
            tasks=Joined(train.names, held_out.names),
            train=range(count),
            eval=range(count, count + len(held_out.names)),
            eval_episodes=len(held_out.names),
            shapes={"prompt": ()},
            expert=all(problem.gold or problem.reply for problem in checked),
            longest={
                "prompt": self._prompts.max_later_tokens if self._turns > 1 else train.longest or held_out.longest
            },
            max_decisions=max(len(problem.each_reply()) for problem in checked) if self._imitates else self._turns,
            subsets=Joined(train.subsets, held_out.subsets),
            partitions=one_slot_each(slots),
            mixture=self._config.data.mixture(train.names),
            benchmark_differences=[f"{held_out.left_out} prompts left out for their length"]
            if held_out.left_out
            else [],
            repeats={count + task: count + first for task, first in firsts if first != task},
        )

    async def demonstrate(self, slots: np.ndarray) -> tuple[Packed, Step]:
        """Answer as an expert, and end with a stop token."""
        for slot in slots:
            self._conversations[slot].is_demonstration = True
        written = (self._prompts.as_written(self._demonstration(self._conversations[slot].problem)) for slot in slots)
        encoded = ([*self._tokenizer.encode(text, add_special_tokens=False), stop] for text, stop in written)
        chunks = Packed.of([np.array(ids, dtype=np.int64) for ids in encoded])
        return chunks, await self.step(slots, chunks)

    def _demonstration(self, problem: Problem) -> Problem:
        """Return the problem with the reply to imitate. A warm-up prefers one whose answer the grader would find."""
        if problem.reply and (self._imitates or not problem.gold):
            return problem
        is_marked = self._place in ("auto", "marked")
        text = problem.solution if problem.solution and is_marked else places.demonstration(problem.gold, self._place)
        return replace(problem, reply={"role": "assistant", "content": text})

    async def close(self) -> None:
        await super().close()
        await self._grader.close()

    async def _begin(self, task: int, seed: int, evaluation: bool) -> Conversation[LaterTurns]:
        last_turn = self._train[task] if task in self.spec.train else self._held_out[task - self.spec.eval.start]
        earlier = last_turn[0].each_reply()[:-1] if self._imitates and not evaluation else []
        turns = [*zip(earlier, self._prompts.tokenize(earlier), strict=True), last_turn] if earlier else [last_turn]
        problem, prompt = turns[0]
        return Conversation(last_turn[0].name, problem, turns[1:], prompt)

    async def _turn(self, conversation: Conversation[LaterTurns], ids: np.ndarray) -> float:
        """Take one completion. In a conversation that is imitated, the next prompt is the row's own."""
        if not conversation.state:
            return await super()._turn(conversation, ids)
        conversation.problem, conversation.prompt = conversation.state.pop(0)
        conversation.first_prompt = conversation.prompt.bare
        conversation.written += ids.tolist()
        return 0.0

    async def _judge(self, ended: Sequence[Conversation[LaterTurns]]) -> list[Judgement]:
        verdicts = await asyncio.gather(*map(self._grade, ended))
        rewards = await self._reward(ended, [verdict.correct for verdict in verdicts])
        if not ended[0].evaluation and not self._has_seen_training:
            self._first_results += zip(ended, verdicts, rewards, strict=True)
            if len(self._first_results) >= min(self._slots, _FEWEST_TO_JUDGE):
                self._check_first_rewards(*zip(*self._first_results, strict=True))
        return list(map(_judgement, ended, verdicts, rewards))

    async def _grade(self, conversation: Conversation[LaterTurns]) -> grader.Verdict:
        """The grader reads only the last turn, so a tool cannot answer for the model."""
        problem = conversation.problem
        marked = places.as_marked(conversation.replies[-1], self._place, problem.data_source)
        return await self._grader.grade(marked, problem.gold, whole=self._place == "whole")

    def _check_first_rewards(
        self, ended: Sequence[Conversation[LaterTurns]], verdicts: Sequence[grader.Verdict], rewards: Sequence[Reward]
    ) -> None:
        """Show a completion if none of the first that are trained on has earned anything."""
        self._has_seen_training = True
        if any(reward.total or reward.failed for reward in rewards):
            return
        cause = "" if self._uses_grader else " A reward function's solution_str holds no prompt."
        if self._uses_grader and not any(verdict.answer for verdict in verdicts):
            cause = f" The grader found no answer in any, where reward.answer={self._place} looks."
        text = ended[0].raw_text
        shown = text if len(text) <= _SHOWN_CHARACTERS else f"...{text[-_SHOWN_CHARACTERS:]}"
        log.warning(f"the first {len(ended)} completions all earned 0.{cause} That of {ended[0].name} is {shown!r}")


def _judgement(conversation: Conversation[LaterTurns], verdict: grader.Verdict, reward: Reward) -> Judgement:
    flags = {"no_answer": not verdict.answer, **{name: verdict.fault == fault for name, fault in _FAULTS.items()}}
    transcript = {"gold": conversation.problem.gold, **verdict._asdict()}
    if reward.details:
        transcript["details"] = reward.details
    return Judgement(reward.total, reward.success, {**flags, **reward.measures}, transcript, reward.failed)
