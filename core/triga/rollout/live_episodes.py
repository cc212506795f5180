"""The one collection loop: start episodes in free slots, and have all that are running take a turn."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from triga import bad_values, seeds
from triga.bad_values import Flaw
from triga.batch import INTERVENED
from triga.config.algorithm import Collecting
from triga.policy import Decisions
from triga.ragged import Column, Columns, Ragged, concat, offsets_of, segment_sum, size, take
from triga.rollout.engine import ActOptions, Batching, Engine
from triga.rollout.link import RunLink
from triga.rollout.sources import EpisodeSource
from triga.rollout.teacher import Teacher
from triga.rollout.turn_log import TurnLog
from triga.truncation import Truncation
from triga_envs import End, Env, Packed, Starts, Step
from triga_envs.protocol import SupervisedEnv


class Acting(NamedTuple):
    """How the decisions of some episodes are made."""

    temperature: float | None
    """None lets the environment's expert decide."""
    train: bool = True
    """Without it this is an evaluation, and nothing is kept to learn from."""
    augment: bool = True
    """Without it, the policy leaves the expert's observations as they are."""
    truncation: Truncation | None = None
    merges: bool = False
    """Whether the engine may batch them with those of other slots, which makes their rounding depend on timing."""


class LiveEpisodes:
    """The episodes that are running in some of an environment's slots, and take their turns together."""

    def __init__(
        self, env: Env, engine: Engine, collecting: Collecting, teacher: Teacher | None, slots: range, acting: Acting
    ) -> None:
        self._env, self._engine, self._acting = env, engine, acting
        self._collecting, self._teacher = collecting, teacher
        self._link: RunLink = getattr(env, "link", RunLink())
        self._link.teacher = teacher
        self._device = torch.device(env.spec.device)
        self._slots = torch.arange(slots.start, slots.stop, device=self._device)
        self.live: Columns = {}
        """A row for each running episode, in slot order."""
        self.obs: Columns = {}
        """Each of those episodes' observation."""
        self._has_new_flaws = self._has_critic = False

    async def drive(self, source: EpisodeSource, log: TurnLog, record: Mapping[int, str]) -> None:
        """Take turns for as long as the source wants. `record` maps episode numbers to paths (see `Starts`)."""
        while source.goes_on(size(self.live)):
            if source.has_more and size(self.live) < len(self._slots) and len(free_slots := self._free_slots()):
                await self.start(*source.fill(free_slots), record)
            if ended := await self._turn(log):
                source.note_ended(ended)

    async def start(self, slots: Tensor, episodes: Columns, record: Mapping[int, str]) -> None:
        paths = {int(slot): path for number, path in record.items() for slot in slots[episodes["number"] == number]}
        task, seed, number = (self._to_env(episodes[name]) for name in ("task", "seed", "number"))
        starts = Starts(task, seed, paths, not self._acting.train, number)
        obs = self._from_env(await self._env.reset(self._to_env(slots), starts))
        zeros = torch.zeros_like(slots)
        fresh = episodes | {"slot": slots, "turn": zeros, "length": zeros, "return": zeros.double(), "flaw": zeros}
        if not bad_values.seem_finite(numbers := bad_values.float_columns(obs)):
            # Such an episode takes one decision on zeros, and then ends as any other with a flaw does.
            fresh["flaw"] = Flaw.OBSERVATION * bad_values.nonfinite_rows(numbers, len(slots), self._device)
            obs = {name: _zeroed(column) for name, column in obs.items()}
            self._has_new_flaws = True
        live = concat([{name: self.live[name] for name in fresh} if self.live else {}, fresh])
        order = live["slot"].argsort()
        self.live, self.obs = take(live, order), take(concat([self.obs, obs]), order)

    async def _turn(self, log: TurnLog) -> Columns:
        """Take one decision in every live slot. Return the episodes that ended, with any that were lost."""
        acting = self._acting
        number, turn = self.live["number"], self.live["turn"]
        decisions, chunks, step = await self._decide_and_step(seeds.key(self.live["key"], turn))
        self._has_critic = acting.train and "value" in decisions.tokens
        outcomes, ended, final_obs = self._apply_step(step)
        if step.intervened is not None and self._collecting.corrections != "stored":
            outcomes["excluded"] = self._excluded(self._from_env(step.intervened))
        log.add({"number": number, **outcomes}, decisions, train=acting.train)
        if log.history:
            log.history.append({"number": number, "turn": turn, "chunk": chunks})
        if size(final_obs) and self._collecting.final_observations and acting.train and acting.temperature:
            truncated = take(ended, ended["end"] == End.TRUNCATED)
            unused = await self._decide(final_obs, seeds.key(truncated["key"], truncated["turn"]), acting.temperature)
            if INTERVENED in decisions.inputs:
                unused.inputs[INTERVENED] = torch.zeros_like(truncated["number"], dtype=torch.bool)
            log.add_final_observations(truncated["number"], unused)
        if step.late is not None:
            late = self._from_env(step.late._asdict())
            ended = log.judge(ended, late, measures=late.pop("measures"))
        if not ended:
            return {}
        is_lost = ended["end"] == End.LOST
        if is_lost.any():
            log.forget(ended["number"][is_lost])
        if size(kept := take(ended, ~is_lost) if is_lost.any() else ended):
            bootstrap = torch.zeros(size(kept), device=self._device)
            if size(final_obs):
                bootstrap[kept["end"] == End.TRUNCATED] = await self.value(final_obs)
            log.episodes.append(kept | {"bootstrap": bootstrap})
        return ended

    async def _decide_and_step(self, keys: Tensor) -> tuple[Decisions, Column, Step]:
        """Return the decisions that the batch is to hold, the chunks that ran, and what came of them."""
        acting, slots = self._acting, self._to_env(self.live["slot"])
        if acting.temperature is None:
            chunks, step = await self._env.demonstrate(slots)
            decisions = await self._engine.encode(self.obs, self._from_env(chunks), keys if acting.augment else None)
            return decisions, decisions.chunks, step
        decisions = await self._decide(self.obs, keys, acting.temperature)
        self._link.version = decisions.version
        is_labelled = acting.train and self._collecting.labels
        if is_labelled or not acting.train:
            self._mark_broken_decisions(decisions)
        if is_labelled:
            labels, chunks, step = await self._label_and_step(slots, decisions, keys)
            if step.intervened is not None:
                labels = self._from_env(step.ran).where(self._from_env(step.intervened)[:, None, None], labels)
            labelled = await self._engine.encode(self.obs, labels, keys)
            return labelled._replace(version=decisions.version), chunks, step
        step = await self._env.step(slots, self._to_env(decisions.chunks))
        if self._collecting.keeps_observations:
            decisions = decisions._replace(inputs=self.obs | {"chunk": decisions.chunks})
        if step.ran is not None and self._collecting.corrections == "stored":
            ran = {"chunk": self._from_env(step.ran), INTERVENED: self._from_env(step.intervened)}
            decisions = decisions._replace(chunks=ran["chunk"], inputs=decisions.inputs | ran)
        # Only samples from the policy's whole distribution measure its divergence from the teacher's.
        if self._teacher and self._collecting.teacher_scores and acting.temperature and not acting.truncation:
            logprobs = await self._teacher.score(self.obs, decisions.chunks, acting.temperature)
            decisions = decisions._replace(tokens=decisions.tokens | {"teacher_logprob": logprobs})
        return decisions, decisions.chunks, step

    def _excluded(self, intervened: Tensor) -> Tensor:
        """Return the decisions that cannot be trained on. Without a teacher, only a correction gives a label."""
        if self._collecting.corrections == "left out":
            return intervened
        return torch.zeros_like(intervened) if self._teacher else ~intervened

    async def _label_and_step(self, slots: Any, decisions: Decisions, keys: Tensor) -> tuple[Tensor, Tensor, Step]:
        """Return the labels, the chunks that ran, and what came of them."""
        proposed, share_at = decisions.chunks, self._collecting.expert_share
        assert isinstance(proposed, Tensor) and share_at
        takes_over = seeds.uniform(seeds.key(keys, seeds.SeedStream.TAKE_OVER), 1)[:, 0] < share_at(decisions.version)
        if self._teacher:
            labels = cast(Tensor, await self._teacher.label(self.obs, keys))
            chunks = proposed.index_put((takes_over,), labels[takes_over])
            return labels, chunks, await self._env.step(slots, self._to_env(chunks))
        env = cast(SupervisedEnv, self._env)
        given, step = await env.supervise(slots, self._to_env(proposed), self._to_env(takes_over))
        labels = self._from_env(given)
        return labels, proposed.index_put((takes_over,), labels[takes_over]), step

    async def replay(self, chunks: Column) -> None:
        """Run a chunk in every live slot, and note nothing."""
        self._apply_step(await self._env.step(self._to_env(self.live["slot"]), self._to_env(chunks)))

    async def _decide(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        acting = self._acting
        unmerged = Batching.ALONE if acting.train else Batching.INVARIANT
        options = ActOptions(Batching.MERGED if acting.merges else unmerged, acting.truncation)
        return await self._engine.act(obs, keys, temperature, options)

    def _mark_broken_decisions(self, decisions: Decisions) -> None:
        """Mark the episodes whose policy gave a number that is not finite, where no tokens are kept to check later.

        A chunk of ids cannot be a NaN, so its log-probs tell.
        """
        outputs = bad_values.float_columns({"chunks": decisions.chunks})
        if isinstance(decisions.chunks, Ragged):
            outputs = bad_values.float_columns(decisions.tokens)
        if bad_values.seem_finite(outputs):
            return
        broken = bad_values.nonfinite_rows(outputs, len(outputs[0]), self._device)
        if isinstance(decisions.chunks, Ragged):
            broken = segment_sum(broken.long(), offsets_of(decisions.lengths)) > 0
        self.live = self.live | {"flaw": self.live["flaw"].masked_fill(broken, Flaw.POLICY)}
        self._has_new_flaws = True

    def _apply_step(self, step: Step) -> tuple[Columns, Columns, Columns]:
        """Move the live episodes on.

        Return each decision's `rewards` and count of `executed` actions, the episodes that ended, and the truncated
        ones' observations.
        """
        end, executed, obs = self._from_env(step.end), self._from_env(step.executed), self._from_env(step.obs)
        padded = self._from_env(step.rewards).float()
        padded = padded.where(self._arange(padded.shape[1]) < executed[:, None], 0)
        if self._has_new_flaws or not bad_values.seem_finite([padded, *bad_values.float_columns(obs)]):
            end, obs = self._end_flawed(end, padded, obs)
            padded = _zeroed(padded)
        live = self.live | {
            "turn": self.live["turn"] + 1,
            "length": self.live["length"] + executed,
            "return": self.live["return"] + padded.sum(1),
            "end": end,
            "success": self._from_env(step.success),
            **self._from_env(step.measures),
        }
        outcomes = {"rewards": padded, "executed": executed.clone()}
        if not end.any():  # all are still open, as on most turns
            self.live, self.obs = live, take(obs, end == End.OPEN)  # a copy, for the arrays may be reused
            return outcomes, {}, {}
        observed = end[(end == End.OPEN) | (end == End.TRUNCATED)]
        self.live, self.obs = take(live, end == End.OPEN), take(obs, observed == End.OPEN)
        return outcomes, take(live, end != End.OPEN), take(obs, observed == End.TRUNCATED)

    def _end_flawed(self, end: Tensor, rewards: Tensor, obs: Columns) -> tuple[Tensor, Columns]:
        """Mark and end the episodes that have a value which is not finite. Returns the ends and the others' obs."""
        self._has_new_flaws = False
        observed = ((end == End.OPEN) | (end == End.TRUNCATED)).nonzero().flatten()
        unusable = bad_values.nonfinite_rows(bad_values.float_columns(obs), len(observed), self._device)
        flaw = self.live["flaw"].masked_fill(~rewards.isfinite().all(1), Flaw.REWARD)
        flaw[observed[unusable]] = Flaw.OBSERVATION
        flaw = torch.where(self.live["flaw"] == Flaw.POLICY, self.live["flaw"], flaw)  # It caused the others.
        self.live = self.live | {"flaw": flaw}
        end = end.masked_fill((flaw != Flaw.NONE) & (end != End.LOST), End.TERMINATED)
        return end, take(obs, flaw[observed] == Flaw.NONE)

    async def value(self, obs: Columns) -> Tensor:
        """Return the critic's value for each observation, or zeros if there is no critic."""
        if self._acting.temperature is None or not self._has_critic:
            return torch.zeros(size(obs), device=self._device)
        decisions = await self._decide(obs, self._arange(size(obs)), self._acting.temperature)
        return decisions.tokens["value"][offsets_of(decisions.lengths)[:-1]]

    def _free_slots(self) -> Tensor:
        if not size(self.live):
            return self._slots
        return self._slots[:0] if self._env.spec.lockstep else self._slots[~torch.isin(self._slots, self.live["slot"])]

    def _arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self._device)

    def _to_env(self, column: Column) -> Any:
        if isinstance(column, Ragged):
            return Packed(self._to_env(column.values), self._to_env(column.lengths))
        return column.numpy() if self._device.type == "cpu" else column

    def _from_env(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self._from_env(column) for name, column in value.items()}
        if isinstance(value, Packed):
            return Ragged.of(self._from_env(value.values), self._from_env(value.lengths))
        return torch.as_tensor(value, device=self._device)


def _zeroed(column: Any) -> Any:
    """Put zeros in place of the numbers that are not finite."""
    return column.nan_to_num(0, 0, 0) if isinstance(column, Tensor) and column.is_floating_point() else column
