"""An environment with LIBERO's observations and no simulator. Every episode is one decision."""

import numpy as np

from gpu import workload
from gpu.workload import Call
from triga.config import Config
from triga_envs import End, Packed, Spec, Starts, Step

CAMERAS = ("image", "wrist_image")
STATE_DIMS = 8

Observations = dict[str, np.ndarray | Packed]


def libero_spec(config: Config) -> Spec:
    cameras = dict.fromkeys(CAMERAS[: config.policy.cameras], workload.FRAME_SHAPE)
    return Spec(
        tasks=["task"],
        train=range(1),
        eval=range(1),
        eval_episodes=1,
        shapes=cameras | {"state": (STATE_DIMS,), "instruction": ()},
        action_shape=(workload.ACTION_DIMS,),
        chunk=config.env.chunk,
        longest={"instruction": workload.longest(workload.INSTRUCTION_BYTES)},
        max_decisions=1,
        upside_down=True,
    )


def observe(spec: Spec, call: Call, rows: int) -> Observations:
    cameras = [name for name in CAMERAS if name in spec.shapes]
    frames = {name: workload.frames(call, rows, camera) for camera, name in enumerate(cameras)}
    state = call.generator(3).uniform(-0.3, 0.3, (rows, STATE_DIMS)).astype(np.float32)
    encoded = [text.encode() for text in workload.instructions(call, rows)]
    values = np.frombuffer(b"".join(encoded), np.uint8).copy()
    lengths = np.array([len(text) for text in encoded], dtype=np.int64)
    return frames | {"state": state, "instruction": Packed(values, lengths)}


class FramesEnv:
    """It gives one call's observations, and must have a slot for each of them."""

    restarts = 0

    def __init__(self, spec: Spec, call: Call) -> None:
        self.spec = spec
        self._call = call

    async def reset(self, slots: np.ndarray, starts: Starts) -> Observations:
        return observe(self.spec, self._call, len(slots))

    async def step(self, slots: np.ndarray, chunks: np.ndarray) -> Step:
        count = len(slots)
        rewards = workload.rewards(self._call, count * self.spec.chunk)
        return Step(
            obs=observe(self.spec, self._call, rows=0),
            rewards=rewards.reshape(count, self.spec.chunk),
            executed=np.full(count, self.spec.chunk),
            end=np.full(count, End.TERMINATED),
            success=np.zeros(count, bool),
            measures={},
        )
