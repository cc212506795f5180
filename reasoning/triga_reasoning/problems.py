"""Problems as an environment: the prompt is the observation, the completion the action, the grader the reward."""

import asyncio
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError

from triga_envs import End, Packed, Spec, Starts, Step, UserError
from triga_envs.protocol import Obs
from triga_reasoning import grader
from triga_reasoning.config import CausalLMConfig, TextConfig
from triga_reasoning.data import Problem
from triga_reasoning.rewards import RewardFunction

log = logging.getLogger("triga.problems")


class Problems:
    """An `Env` whose episodes have one decision. Text is tokenised once, and completions are only ever decoded."""

    restarts = 0

    def __init__(self, config: TextConfig, slots: int) -> None:
        self._data, self._whole = config.data, config.reward.answer == "whole"
        self._reward = RewardFunction(config.reward.function) if config.reward.function else None
        rows = self._data.load(graded=not self._reward)
        if "data.eval" not in rows and config.run.eval_every:
            log.warning("data.eval is unset, so nothing will be evaluated.")

        from triga_reasoning.tokens import Vocabulary  # slow to import, and the mistakes above should show at once

        assert isinstance(config.policy, CausalLMConfig)
        self._vocabulary = Vocabulary.load(config.policy)
        self._problems: list[Problem] = []
        self._prompts: list[np.ndarray] = []
        ranges = {key: self._add(key, problems, config.rollout.max_new_tokens) for key, problems in rows.items()}
        held = ranges.get("data.eval", range(0))
        names = [problem.name for problem in self._problems]
        answered = all(problem.gold for problem in self._problems)
        train = ranges["data.train"]
        longest = {"prompt": max(len(self._prompts[task]) for task in train)}
        self.spec = Spec(
            names, train, held, len(held), {"prompt": ()}, expert=answered, longest=longest, max_decisions=1
        )
        self._tasks = np.zeros(slots, dtype=np.int64)
        self._record: dict[int, str] = {}

    def _add(self, key: str, problems: list[Problem], new_tokens: int) -> range:
        limit, cause = self._data.max_prompt_tokens, f"data.max_prompt_tokens={self._data.max_prompt_tokens}"
        context = self._vocabulary.context
        if context and context - new_tokens < limit:
            limit, cause = (
                context - new_tokens,
                f"the model's {context} tokens less rollout.max_new_tokens={new_tokens}",
            )
        tokenizer, start = self._vocabulary.tokenizer, len(self._problems)
        # A chat template writes its own special tokens.
        encoded = tokenizer(list(map(self._render, problems)), add_special_tokens=not self._data.chat, verbose=False)
        for problem, ids in zip(problems, encoded["input_ids"], strict=True):
            if max(ids, default=0) >= self._vocabulary.size:
                raise UserError(f"{problem.name} has token {max(ids)}, which the model lacks. Check policy.tokenizer.")
            if len(ids) <= limit:
                self._problems.append(problem)
                self._prompts.append(np.array(ids, dtype=np.int64))
        kept = range(start, len(self._problems))
        if not kept:
            raise UserError(f"{key}: every prompt is longer than {cause}.")
        if len(kept) < len(problems):
            log.warning(f"{key}: dropped {len(problems) - len(kept)} of {len(problems)} prompts, longer than {cause}.")
        return kept

    def _render(self, problem: Problem) -> str:
        messages = problem.prompt
        if isinstance(messages, str):
            question = f"{messages}\n\n{self._data.instruction}" if self._data.instruction else messages
            messages = [{"role": "user", "content": question}]
        if not self._data.chat:
            return "\n\n".join(message["content"] for message in messages)
        if not self._vocabulary.tokenizer.chat_template:
            raise UserError("the tokenizer has no chat template. Set data.chat=false, or choose a policy.tokenizer.")
        try:
            return self._vocabulary.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise UserError(f"{problem.name}: the chat template refuses these messages: {error}") from None

    async def reset(self, slots: np.ndarray, starts: Starts) -> Obs:
        self._tasks[slots] = starts.task
        self._record.update(starts.record)
        return {"prompt": Packed.of([self._prompts[task] for task in starts.task])}

    async def step(self, slots: np.ndarray, chunks: Packed) -> Step:
        results = await asyncio.gather(*map(self._judge, slots.tolist(), chunks.rows()))

        def column(name: str) -> np.ndarray:
            return np.array([result[name] for result in results])

        return Step(
            obs={},
            rewards=column("reward")[:, None],
            executed=np.ones(len(slots), dtype=np.int64),
            end=np.full(
                len(slots), End.TERMINATED
            ),  # also when cut off: the reward is final, with nothing to bootstrap
            success=column("correct"),
            measures={"length": chunks.lengths, "cut_off": column("cut_off")},
        )

    async def _judge(self, slot: int, ids: np.ndarray) -> dict[str, Any]:
        task, tokenizer = self._tasks[slot], self._vocabulary.tokenizer
        problem, finished = self._problems[task], int(ids[-1]) in self._vocabulary.stop_ids
        completion = tokenizer.decode(ids[:-1] if finished else ids, skip_special_tokens=True)
        # Some chat templates open the <think> block themselves.
        opened = "<think>" if tokenizer.decode(self._prompts[task][-8:]).rstrip().endswith("<think>") else ""
        verdict = grader.grade(opened + completion, problem.gold, whole=self._whole)
        reward = await self._reward(problem, completion) if self._reward else float(verdict.correct)
        result = {"completion": completion, "gold": problem.gold, **verdict._asdict(), "reward": reward}
        result["cut_off"] = not finished
        if path := self._record.pop(slot, None):
            _write_transcript(path, {"task": problem.name, "prompt": tokenizer.decode(self._prompts[task]), **result})
        return result

    async def demonstrate(self, slots: np.ndarray) -> tuple[Packed, Step]:
        """The row's worked solution, or else its bare answer, and a stop token."""
        completions = []
        for problem in (self._problems[task] for task in self._tasks[slots]):
            text = problem.gold if self._whole else problem.solution or f"\\boxed{{{problem.gold}}}"
            ids = self._vocabulary.tokenizer.encode(text, add_special_tokens=False)
            completions.append(np.array([*ids, *self._vocabulary.stop_ids[:1]], dtype=np.int64))
        chunks = Packed.of(completions)
        return chunks, await self.step(slots, chunks)

    async def close(self) -> None:
        pass


def _write_transcript(path: str, transcript: Mapping[str, Any]) -> None:
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{path}.json").write_text(json.dumps(transcript, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
