"""ManiSkill's GPU back end: every slot in one tensor, stepping in lockstep, with nothing copied to the host."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from triga_envs.adapters.maniskill.draws import RowDraws
from triga_envs.errors import UserError
from triga_envs.host.rules import Rules
from triga_envs.host.video import Video, side_by_side
from triga_envs.protocol import End, Obs, Packed, Starts, Step

log = logging.getLogger("triga.envs")


class Batched:
    """All the slots of one ManiSkill task, with GPU physics.

    A slot whose episode is over goes on simulating, under a mask.
    """

    @torch.no_grad()
    def __init__(self, task: Any, rules: Rules, *, grouped: bool = False, partial_resets: bool = True) -> None:
        if rules.limit(task.time_limit, True) is None:
            raise UserError(f"{task.name} has no time limit of its own. Set env.max_steps.")
        self._task, self._env, self._rules, self._grouped = task, task.env, rules, grouped
        self._device, count = self._env.device, self._env.num_envs
        self._steps, self._limit, self._early, self._seed = self._tensor(np.full((4, count), -1))
        self._success, self._success_at_end = self._tensor(np.zeros((2, count), dtype=bool))
        self._info_names: list[str] = []
        self._info_sums = self._tensor(np.zeros((2, 0, count)))
        """[2, names, slots]: each episode's sum so far of each number in the task's `info`, and how many it has had."""
        self._lockstep = not (partial_resets and task.partial_resets)
        self._states: Tensor | None = None
        self._steps_a_frame = rules.chunk if rules.video == "policy" else 1
        self._open_videos: dict[int, Video] = {}
        self.videos: list[Video] = []
        self._env._set_episode_rng = lambda seed, rows: None  # it would replace every slot's generator
        self._own_instruction = rules.instructions.of([task.name]) * count if rules.instructions else None
        controllers = self._env.agent.controller
        for controller in controllers.values() if isinstance(controllers, dict) else [controllers]:
            controller.reset = partial(self._reset_controller, controller.reset)

        slots = torch.arange(count, device=self._device)
        obs = self.reset(slots, Starts(0 * slots, slots, {}, evaluation=True))
        self.spec = rules.spec(
            [task.name],
            [task.time_limit],
            100,
            shapes={key: () if isinstance(rows, Packed) else tuple(rows.shape[1:]) for key, rows in obs.items()},
            action_shape=task.action_shape,
            device=str(self._device),
            about=task.about,
            held_out=task.held_out,
            lockstep=self._lockstep,
            saturation_limits=task.saturation_limits,
            state_names=task.state_names,
            action_names=task.action_names,
        )

    @torch.no_grad()
    def reset(self, slots: Any, starts: Starts) -> Obs:
        env, slots, seeds = self._env, self._tensor(slots), self._tensor(starts.seed)
        self._steps[slots], self._seed[slots] = 0, seeds
        self._resetting = torch.arange(len(self._seed), device=self._device) if self._lockstep else slots
        rows, seeds = self._resetting.tolist(), self._seed[self._resetting]
        env._episode_seed[rows] = seeds.tolist()
        for row in rows:
            env._batched_episode_rng.rngs[row].seed(env._episode_seed[row])
        env._episode_seed[0] = env._episode_seed[rows[0]]  # ManiSkill seeds torch with it, for draws that have no rows
        env._episode_rng = env._batched_episode_rng.rngs[rows[0]]
        with RowDraws(seeds):
            self._task.reset(options={"env_idx": self._resetting})

        self._limit[slots] = self._rules.limit(self._task.time_limit, starts.evaluation) or 0
        self._early[slots] = int(self._rules.early(starts.evaluation))
        self._success[slots] = self._success_at_end[slots] = False
        self._info_sums[:, :, slots] = 0
        if self._grouped and not starts.evaluation:
            self._check_groups(slots)
        texts = self._own_instruction or self._task.instructions()
        self._instructions = texts and _padded(texts, self._device)
        for row in self._open_videos.keys() & set(rows):
            del self._open_videos[row]
        for row, path in starts.record.items():
            fps = env.control_freq / self._steps_a_frame
            self._open_videos[row] = Video(path, texts[row] if texts else self._task.name, fps)
        if self._open_videos:
            self._record_frame(slots)
        return self._pack(self._task.observe(), slots)

    @torch.no_grad()
    def step(self, slots: Any, chunks: Any) -> Step:
        slots, chunks = self._tensor(slots), self._tensor(chunks).float()
        actions = chunks.new_zeros(len(self._steps), *chunks.shape[2:])
        rewards = chunks.new_zeros(chunks.shape[:2])
        end, before = torch.full_like(slots, End.OPEN), self._steps[slots]
        kept: dict[str, Tensor] = {}
        for index in range(chunks.shape[1]):
            running = end == End.OPEN
            actions[slots] = chunks[:, index]
            reward, over, success = (column[slots] for column in self._task.step(actions))
            rewards[:, index] = reward.float().where(running, 0)
            self._steps[slots] += running
            self._success[slots] |= success & running
            self._success_at_end[slots] = success.where(running, self._success_at_end[slots])
            self._add_info(slots, running)
            now = self._early[slots].where(over, End.OPEN)
            now = now.where((now != End.OPEN) | (self._steps[slots] < self._limit[slots]), End.TRUNCATED)
            end = now.where(running, end)
            if self._open_videos:
                has_frame = (end != End.OPEN) | ((index + 1) % self._steps_a_frame == 0)
                self._record_frame(slots[running & has_frame])
            # An episode that is cut short inside the chunk is observed at once, before its slot moves on.
            last = index == chunks.shape[1] - 1
            due = running & ((end == End.TRUNCATED) | ((end == End.OPEN) & last))
            wanted, going = torch.stack([due.any(), (end == End.OPEN).any()]).tolist()
            for key, rows in self._task.observe().items() if wanted else ():
                if key in kept:
                    kept[key][slots[due]] = rows[slots[due]]
                else:
                    kept[key] = rows if last else rows.clone()
            if not going:
                break
        if self._open_videos:
            self.videos += [
                self._open_videos.pop(row) for row in slots[end != End.OPEN].tolist() if row in self._open_videos
            ]
        sums, counts = self._info_sums[:, :, slots]
        info = {f"info/{name}": means for name, means in zip(self._info_names, sums / counts, strict=True)}
        return Step(
            obs=self._pack(kept, slots[end != End.TERMINATED]) if kept else {},
            rewards=rewards,
            executed=self._steps[slots] - before,
            end=end,
            success=self._success[slots],
            measures={"success_at_end": self._success_at_end[slots], **info},
        )

    def close(self) -> None:
        self._env.close()

    def _add_info(self, slots: Tensor, running: Tensor) -> None:
        """Add a step's `info` to the sums, all its numbers at once."""
        info = self._task.info
        if new := [name for name in info if name not in self._info_names]:
            self._info_names += new
            self._info_sums = torch.nn.functional.pad(self._info_sums, (0, 0, 0, len(new)))
        if info:
            columns = [info[name] if name in info else self._steps * torch.nan for name in self._info_names]
            values = torch.stack(columns)[:, slots].double()
            counted = running & values.isfinite()
            self._info_sums[:, :, slots] += torch.stack([values.where(counted, 0), counted])

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self._device)

    def _pack(self, obs: dict[str, Tensor], slots: Tensor) -> Obs:
        packed: Obs = self._rules.shown({key: rows[slots].to(self._device) for key, rows in obs.items()})
        if self._instructions and "image" in obs:
            text, lengths = (column[slots] for column in self._instructions)
            filled = torch.arange(text.shape[1], device=self._device) < lengths[:, None]
            packed["instruction"] = Packed(text[filled], lengths)
        return packed

    def _reset_controller(self, reset: Callable[[], None]) -> None:
        """Reset a controller only in the slots that are being reset.

        After a partial reset, ManiSkill would drop the targets of the episodes that go on, too.
        """
        scene = self._env.scene
        everyone, scene._reset_mask = scene._reset_mask, torch.zeros_like(scene._reset_mask)
        scene._reset_mask[self._resetting] = True
        reset()
        scene._reset_mask = everyone

    def _check_groups(self, slots: Tensor) -> None:
        states = self._task.states()
        self._states = states.clone() if self._states is None else self._states
        self._states[slots] = states[slots]
        seeds, order = self._seed.sort()
        apart = (self._states[order].diff(dim=0).abs() > 1e-3).any(1)
        if (apart & (seeds.diff() == 0) & torch.isin(seeds[1:], self._seed[slots])).any():
            self._grouped = False
            log.warning(
                f"the episodes of a group do not start alike in {self._task.name} on the GPU, so their returns also "
                "differ by their starts. Set env.physics=cpu for shared starts."
            )

    def _record_frame(self, slots: Tensor) -> None:
        if not (rows := [row for row in slots.tolist() if row in self._open_videos]):
            return
        try:
            frames = self._frames(rows)
        except Exception as error:  # such as when its cameras do not fit on the GPU
            log.warning(f"there will be no videos: {error}")
            frames = None
        if frames is None:
            self._open_videos.clear()
            return
        for row, frame in zip(rows, frames, strict=True):
            self._open_videos[row].add(frame, int(self._steps[row]), bool(self._success[row]))

    def _frames(self, rows: list[int]) -> list[np.ndarray] | None:
        if self._rules.video == "policy":
            obs = self._rules.shown(self._task.observe())
            return [side_by_side({key: column[row].cpu().numpy() for key, column in obs.items()}) for row in rows]
        frames = self._task.render()
        return None if frames is None else [frames[row].cpu().numpy() for row in rows]


def _padded(texts: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the texts as [slots, longest] bytes, and each one's length."""
    encoded = np.array([text.encode() for text in texts])
    table = encoded.view(np.uint8).reshape(len(texts), -1)
    return torch.as_tensor(table, device=device), torch.as_tensor(np.char.str_len(encoded), device=device).long()
