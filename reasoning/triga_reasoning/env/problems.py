"""Problems as an environment: the prompt is the observation, the completion the action, the grader the reward."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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
from triga_reasoning.env.reward_functions import Completion
from triga_reasoning.env.rewards import GRADER, Reward, Rewards
from triga_reasoning.grader import places

if TYPE_CHECKING:
    from triga_reasoning.env.prompts import Prompt

log = logging.getLogger("triga.problems")

_FAULTS = {"grader_timeouts": "timeout", "grader_errors": "error"}
_MOST_DATA_SOURCES = 100
_SHOWN_CHARACTERS = 300


@dataclass
class _Episode:
    problem: Problem
    prompt: "Prompt"
    """The conversation so far."""
    record: str | None
    evaluation: bool
    first_prompt: np.ndarray
    turns: int = 0
    written: list[int] = field(default_factory=list)
    """The tokens that the model wrote."""
    text: str = ""
    """All the text that came after the first prompt."""
    raw_text: str = ""
    """The same, with its special tokens."""
    cut_off: bool = False
    verdict: grader.Verdict | None = None
    """It is None until the episode ends."""


class Problems:
    """An `Env` whose episodes have one decision, and one more after each turn that calls a tool.

    A tool's reply joins the next prompt, and so is never an action, nor in any loss.
    """

    restarts = 0

    def __init__(self, config: TextConfig, slots: int, *, evaluation_only: bool = False) -> None:
        reward, self._turns = config.reward, config.rollout.turns
        self._rewards, self._place = Rewards(reward, config.max_completion_tokens), reward.answer
        self._imitates, self._uses_grader = config.algorithm.imitates, GRADER in reward.parts
        self._grader = grader.Grader(reward.grader_timeout_s, reward.grader_memory_mb)
        rows = config.data.load(graded=self._uses_grader, imitated=self._imitates, held_out_only=evaluation_only)
        if evaluation_only and not rows:
            raise UserError("there are no held-out problems. Set its data.eval.")
        if "data.eval" not in rows and config.run.eval_every:
            log.warning("data.eval is unset, so nothing will be evaluated.")
        self._rewards.check(next(iter(rows.values()))[0])
        if self._imitates and "data.train" in rows:
            rows["data.train"] = [turn for problem in rows["data.train"] for turn in problem.each_reply()]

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
            expert=all(problem.gold or problem.reply for problem in problems),
            longest={"prompt": longest},
            max_decisions=self._turns,
            subsets=_subsets(problems[: len(train)]) + _subsets(problems[len(train) :]),
        )
        self._episodes: dict[int, _Episode] = {}
        self._transcripts = Nonessential("a transcript could not be kept")
        self._has_seen_training = self._imitates

    def _check_golds(self, problems: Sequence[Problem]) -> None:
        if failing := [problems[row] for row in self._grader.unusable([problem.gold for problem in problems])]:
            listed = "; ".join(f"{problem.name}: {problem.gold[:40]!r}" for problem in failing[:10])
            log.warning(f"{len(failing)} answers would be marked wrong against themselves, such as {listed}.")

    async def reset(self, slots: np.ndarray, starts: Starts) -> Obs:
        for slot, task in zip(slots.tolist(), starts.task.tolist(), strict=True):
            problem, prompt = self._rows[task]
            self._episodes[slot] = _Episode(problem, prompt, starts.record.get(slot), starts.evaluation, prompt.bare)
        return self._observe(slots)

    async def step(self, slots: np.ndarray, chunks: Packed) -> Step:
        episodes = [self._episodes[slot] for slot in slots]
        await asyncio.gather(*map(self._turn, episodes, chunks.rows()))
        over = np.array([episode.verdict is not None for episode in episodes])
        ended = [episode for episode in episodes if episode.verdict is not None]
        verdicts = [episode.verdict for episode in episodes if episode.verdict is not None]
        completions = list(map(self._completion, ended))
        rewards = await self._rewards(completions, [verdict.correct for verdict in verdicts])
        for episode, reward in zip(ended, rewards, strict=True):
            self._keep_transcript(episode, reward)
        if ended and not ended[0].evaluation and not self._has_seen_training:
            self._check_first_rewards(ended, rewards)

        def column(values: Sequence[Any], kind: type = float) -> np.ndarray:
            """Spread the values of the episodes that ended over the slots. An episode that goes on has a zero."""
            spread: np.ndarray = np.zeros(len(slots), kind)
            spread[over] = values
            return spread

        names = dict.fromkeys(name for reward in rewards for name in reward.measures)
        measures = {
            "length": np.array([len(episode.written) for episode in episodes]),
            "cut_off": column([episode.cut_off for episode in ended], bool),
            "no_answer": column([not verdict.answer for verdict in verdicts], bool),
            **{name: column([verdict.fault == fault for verdict in verdicts], bool) for name, fault in _FAULTS.items()},
            **{
                name: np.where(over, column([each.measures.get(name, np.nan) for each in rewards]), np.nan)
                for name in names
            },
            **({"turns": np.array([episode.turns for episode in episodes])} if self._turns > 1 else {}),
        }
        return Step(
            obs=self._observe(slots[~over]),
            rewards=column([reward.total for reward in rewards])[:, None],
            executed=np.ones(len(slots), dtype=np.int64),
            end=np.where(over, End.TERMINATED, End.OPEN),  # also when cut off: there is nothing to bootstrap
            success=column([reward.success for reward in rewards], bool),
            measures=measures,
        )

    async def demonstrate(self, slots: np.ndarray) -> tuple[Packed, Step]:
        """Answer as an expert, and end with a stop token."""
        texts = (self._demonstration(self._episodes[slot].problem) for slot in slots)
        encoded = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
        chunks = Packed.of([np.array([*ids, *self._stop_ids[:1]], dtype=np.int64) for ids in encoded])
        return chunks, await self.step(slots, chunks)

    def _demonstration(self, problem: Problem) -> str:
        """Return the row's reply as it is written. A warm-up prefers one whose answer the grader would find."""
        if problem.reply and (self._imitates or not problem.gold):
            return self._prompts.as_written(problem)
        is_marked = self._place in ("auto", "marked")
        return problem.solution if problem.solution and is_marked else places.demonstration(problem.gold, self._place)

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

    async def _turn(self, episode: _Episode, ids: np.ndarray) -> None:
        """Take one completion. Unless it calls a tool and the episode goes on, the episode gets its verdict."""
        stop, asked = int(ids[-1]), episode.prompt.ids
        finished = stop in self._stop_ids
        # Some chat templates open the <think> block themselves.
        opened = "<think>" if self._tokenizer.decode(asked[-8:]).rstrip().endswith("<think>") else ""
        said = opened + self._add_text(episode, ids[:-1] if finished else ids)
        episode.turns += 1
        episode.written += ids.tolist()
        may_call = finished and episode.turns < self._turns and stop not in self._prompts.vocabulary.placeholders
        if may_call and not self._imitates and (replies := await self._tools.answer(said)):
            between = self._prompts.after_tools(replies, stop)
            if finished := len(asked) + len(ids) + len(between) <= self._prompts.longest:
                episode.prompt = episode.prompt.followed_by(ids, between)
                self._add_text(episode, between)
                return

        # The grader reads only the last turn, so a tool cannot answer for the model.
        marked = places.as_marked(said, self._place, episode.problem.data_source)
        episode.verdict = await self._grader.grade(marked, episode.problem.gold, whole=self._place == "whole")
        episode.cut_off = not finished

    def _add_text(self, episode: _Episode, ids: np.ndarray) -> str:
        """Add tokens to an episode's text. Return them with their special tokens, which may be tags such as <think>."""
        raw_text = self._tokenizer.decode(ids, skip_special_tokens=False)
        episode.text += self._tokenizer.decode(ids, skip_special_tokens=True)
        episode.raw_text += raw_text
        return raw_text

    def _completion(self, episode: _Episode) -> Completion:
        return Completion(
            replace(episode.problem, images=()),  # They would only be copied to the reward's process.
            self._tokenizer.decode(episode.first_prompt) if self._rewards.reads_prompts else "",
            episode.text,
            episode.raw_text,
            episode.written,
            episode.turns,
            episode.cut_off,
        )

    def _keep_transcript(self, episode: _Episode, reward: Reward) -> None:
        if not episode.record or not episode.verdict:
            return
        transcript: dict[str, Any] = {
            "task": episode.problem.name,
            "prompt": self._tokenizer.decode(episode.prompt.bare),
        }
        transcript |= {"completion": episode.text, "gold": episode.problem.gold, **episode.verdict._asdict()}
        transcript |= {"success": reward.success, "reward": reward.total, **reward.measures, "cut_off": episode.cut_off}
        transcript |= {"details": reward.details} if reward.details else {}
        with self._transcripts.attempt():
            text = files.to_json(transcript, indent=1, ensure_ascii=False)
            files.write_atomically(Path(f"{episode.record}.json"), f"{text}\n")

    def _check_first_rewards(self, episodes: Sequence[_Episode], rewards: Sequence[Reward]) -> None:
        """Show a completion if none of the first that are trained on has earned anything."""
        self._has_seen_training = True
        if any(reward.total for reward in rewards):
            return
        cause = "" if self._uses_grader else " A reward function's solution_str holds no prompt."
        if self._uses_grader and not any(episode.verdict and episode.verdict.answer for episode in episodes):
            cause = f" The grader found no answer in any, where reward.answer={self._place} looks."
        text = episodes[0].raw_text
        shown = text if len(text) <= _SHOWN_CHARACTERS else f"...{text[-_SHOWN_CHARACTERS:]}"
        name = episodes[0].problem.name
        log.warning(f"the first {len(episodes)} completions all earned 0.{cause} That of {name} is {shown!r}")


def _subsets(problems: Sequence[Problem]) -> list[tuple[str, ...]]:
    """Return `Spec.subsets` for one split: each problem's file and its `data_source`, where the split has several."""
    kinds = {(problem.source, problem.data_source) for problem in problems}
    by_data_source = 1 < len({data_source for _, data_source in kinds}) <= _MOST_DATA_SOURCES
    names = {kind: tuple(dict.fromkeys(filter(None, kind if by_data_source else kind[:1]))) for kind in kinds}
    return [names[problem.source, problem.data_source] for problem in problems]
