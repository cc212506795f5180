"""An environment whose frames are rotated by 180°, for a policy that was built for frames the other way up."""

from dataclasses import replace
from typing import Any

from triga_envs.protocol import Array, Env, Obs, Packed, Starts, Step


class Rotated:
    """A wrapper that turns an environment's frames by 180°."""

    def __init__(self, env: Env) -> None:
        self._env, self.spec = env, replace(env.spec, upside_down=not env.spec.upside_down)

    @property
    def restarts(self) -> int:
        return self._env.restarts

    async def reset(self, slots: Array, starts: Starts) -> Obs:
        return _rotated(await self._env.reset(slots, starts))

    async def step(self, slots: Array, chunks: Array | Packed) -> Step:
        step = await self._env.step(slots, chunks)
        return step._replace(obs=_rotated(step.obs))

    async def demonstrate(self, slots: Array) -> tuple[Array | Packed, Step]:
        chunks, step = await self._env.demonstrate(slots)
        return chunks, step._replace(obs=_rotated(step.obs))

    async def close(self) -> None:
        await self._env.close()


def _rotated(obs: Obs) -> Obs:
    def rotate(frames: Any) -> Array:
        rows, columns = (list(reversed(range(side))) for side in frames.shape[1:3])  # A tensor takes no step of -1.
        return frames[:, rows][:, :, columns]

    return {key: rotate(column) if key.endswith("image") else column for key, column in obs.items()}
