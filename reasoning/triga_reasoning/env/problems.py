"""Problems as an environment: the prompt is the observation, the completion the action, the grader the reward."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from triga.run import files
from triga_envs import End, Packed, Spec, Starts, Step, UserError
from triga_envs.output import Nonessential
from triga_envs.protocol import Obs
from triga_reasoning import grader
from triga_reasoning.config.text import TextConfig
from triga_reasoning.data import Problem
from triga_reasoning.env.rewards import GRADER, Rewards

if TYPE_CHECKING:
    from triga_reasoning.env.prompts import Prompt

log = logging.getLogger("triga.problems")

_FAULTS = {"grader_timeouts": "timeout", "grader_errors": "error"}
_MOST_DATA_SOURCES = 100


@dataclass
class _Episode:
    problem: Problem
    prompt: "Prompt"
    """The conversation so far."""
    record: str | None
    turns: int = 0
    length: int = 0
    """The tokens that the model wrote."""
    text: str = ""
    """All the text that came after the first prompt."""


class Problems:
    """An `Env` whose episodes have one decision, and one more after each turn that calls a tool.

    A tool's reply joins the next prompt, and so is never an action, nor in any loss.
    """

    restarts = 0

    def __init__(self, config: TextConfig, slots: int, *, evaluation_only: bool = False) -> None:
        reward, self._turns = config.reward, config.rollout.turns
        self._rewards, self._whole = Rewards(reward), reward.answer == "whole"
        self._grader = grader.Grader(reward.grader_timeout_s, reward.grader_memory_mb)
        rows = config.data.load(graded=GRADER in reward.parts, held_out_only=evaluation_only)
        if evaluation_only and not rows:
            raise UserError("there are no held-out problems. Set its data.eval.")
        if "data.eval" not in rows and config.run.eval_every:
            log.warning("data.eval is unset, so nothing will be evaluated.")

        # Slow to import, and the mistakes above should show at once.
        from triga_reasoning.env.prompts import Prompts
        from triga_reasoning.env.tools import Tools

        self._tools = Tools(config.tools)
        self._prompts = Prompts(config, self._tools.schemas)
        self._tokenizer, self._stop_ids = self._prompts.vocabulary.tokenizer, self._prompts.vocabulary.stop_ids
        kept = {key: self._prompts.encode(key, problems) for key, problems in rows.items()}
        train, self._rows = kept.get("data.train", []), [row for some in kept.values() for row in some]
        problems, held = [problem for problem, _ in self._rows], range(len(train), len(self._rows))
        self._check_golds([problem for problem in problems if problem.gold])
        self._has_images = any(problem.images for problem in problems)
        longest = self._prompts.longest if config.tools else max(len(prompt.ids) for _, prompt in train or self._rows)
        self.spec = Spec(
            [problem.name for problem in problems],
            range(len(train)),
            held,
            len(held),
            {"prompt": ()},
            expert=all(problem.gold for problem in problems),
            longest={"prompt": longest},
            max_decisions=self._turns,
            subsets=_subsets(problems[: len(train)]) + _subsets(problems[len(train) :]),
        )
        self._episodes: dict[int, _Episode] = {}
        self._transcripts = Nonessential("a transcript could not be kept")

    def _check_golds(self, problems: Sequence[Problem]) -> None:
        if failing := [problems[row] for row in self._grader.unusable([problem.gold for problem in problems])]:
            listed = "; ".join(f"{problem.name}: {problem.gold[:40]!r}" for problem in failing[:10])
            log.warning(f"{len(failing)} answers would be marked wrong against themselves, such as {listed}.")

    async def reset(self, slots: np.ndarray, starts: Starts) -> Obs:
        for slot, task in zip(slots.tolist(), starts.task.tolist(), strict=True):
            problem, prompt = self._rows[task]
            self._episodes[slot] = _Episode(problem, prompt, starts.record.get(slot))
        return self._observe(slots)

    async def step(self, slots: np.ndarray, chunks: Packed) -> Step:
        results = await asyncio.gather(*map(self._turn, slots.tolist(), chunks.rows()))

        def column(name: str, kind: type = float) -> np.ndarray:
            """Collect one field of the results. An episode that goes on has a zero there."""
            return np.array([result.get(name, 0) for result in results], dtype=kind)

        over, episodes = np.array(list(map(bool, results))), [self._episodes[slot] for slot in slots]
        measures = {
            "length": np.array([episode.length for episode in episodes]),
            "cut_off": column("cut_off", bool),
            "no_answer": np.array([not result.get("answer") for result in results]),
            **{name: np.array([r.get("fault") == fault for r in results]) for name, fault in _FAULTS.items()},
            **{name: column(name) for name in self._rewards.names},
            **({"turns": np.array([episode.turns for episode in episodes])} if self._turns > 1 else {}),
        }
        return Step(
            obs=self._observe(slots[~over]),
            rewards=column("reward")[:, None],
            executed=np.ones(len(slots), dtype=np.int64),
            end=np.where(over, End.TERMINATED, End.OPEN),  # also when cut off: there is nothing to bootstrap
            success=column("correct", bool),
            measures=measures,
        )

    async def demonstrate(self, slots: np.ndarray) -> tuple[Packed, Step]:
        """Answer as an expert, with the row's worked solution or else its bare answer, and a stop token."""
        completions = []
        for problem in (self._episodes[slot].problem for slot in slots):
            text = problem.gold if self._whole else problem.solution or f"\\boxed{{{problem.gold}}}"
            ids = self._tokenizer.encode(text, add_special_tokens=False)
            completions.append(np.array([*ids, *self._stop_ids[:1]], dtype=np.int64))
        chunks = Packed.of(completions)
        return chunks, await self.step(slots, chunks)

    async def close(self) -> None:
        self._rewards.close()
        await self._grader.close()

    def _observe(self, slots: np.ndarray) -> Obs:
        from triga_reasoning.model.images import pack

        episodes = [self._episodes[slot] for slot in slots]
        columns = {"prompt": [episode.prompt.ids for episode in episodes]}
        if self._has_images:
            columns["bare_prompt"] = [episode.prompt.bare for episode in episodes]
            columns["images"] = [pack(episode.problem.images) for episode in episodes]
        return {name: Packed.of(rows) for name, rows in columns.items() if rows}

    async def _turn(self, slot: int, ids: np.ndarray) -> dict[str, Any]:
        """Take one completion.

        Return its verdict and its reward, or nothing if it calls a tool and the episode goes on.
        """
        episode, stop = self._episodes[slot], int(ids[-1])
        finished, asked = stop in self._stop_ids, episode.prompt.ids
        said = self._tokenizer.decode(ids[:-1] if finished else ids, skip_special_tokens=True)
        # Some chat templates open the <think> block themselves.
        opened = "<think>" if self._tokenizer.decode(asked[-8:]).rstrip().endswith("<think>") else ""
        episode.turns, episode.length, episode.text = episode.turns + 1, episode.length + len(ids), episode.text + said
        may_call = finished and episode.turns < self._turns and stop not in self._prompts.vocabulary.placeholders
        if may_call and (replies := await self._tools.answer(opened + said)):
            between = self._prompts.after_tools(replies, stop)
            if finished := len(asked) + len(ids) + len(between) <= self._prompts.longest:
                episode.prompt = episode.prompt.followed_by(ids, between)
                episode.text += self._tokenizer.decode(between, skip_special_tokens=True)
                return {}

        # The grader reads only the last turn, so a tool cannot answer for the model.
        verdict = await self._grader.grade(opened + said, episode.problem.gold, whole=self._whole)
        result = {"completion": episode.text, "gold": episode.problem.gold, **verdict._asdict()}
        result |= await self._rewards(episode.problem, episode.text, verdict.correct) | {"cut_off": not finished}
        if episode.record:
            prompt = self._tokenizer.decode(episode.prompt.bare)
            transcript = {"task": episode.problem.name, "prompt": prompt, **result}
            with self._transcripts.attempt():
                text = files.to_json(transcript, indent=1, ensure_ascii=False)
                files.write_atomically(Path(f"{episode.record}.json"), f"{text}\n")
        return result


def _subsets(problems: Sequence[Problem]) -> list[tuple[str, ...]]:
    """Return `Spec.subsets` for one split: each problem's file and its `data_source`, where the split has several."""
    kinds = {(problem.source, problem.data_source) for problem in problems}
    by_data_source = 1 < len({data_source for _, data_source in kinds}) <= _MOST_DATA_SOURCES
    names = {kind: tuple(dict.fromkeys(filter(None, kind if by_data_source else kind[:1]))) for kind in kinds}
    return [names[problem.source, problem.data_source] for problem in problems]
