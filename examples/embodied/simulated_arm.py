"""Runs lerobot_arm.py on LeRobot's own SO-101 driver, with imitated servos, a MuJoCo arm and a scripted person.

usage, in LeRobot's venv: python simulated_arm.py --port 8000 [--demonstrations 3] [--no-corrections]

The task is to bring the gripper within 3 cm of one spot, from a random pose, in 50 steps.
"""

import argparse
import itertools
import json
import os
import pty
import subprocess
import sys
import tempfile
import threading
import time
import tty
from collections.abc import Callable, Iterator
from pathlib import Path

import mujoco
import numpy as np

JOINTS = ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper")
LINKS = (("0 0 1", 0.06), ("0 1 0", 0.116), ("0 1 0", 0.135), ("0 1 0", 0.06), ("0 0 1", 0.08), ("1 0 0", 0.02))
"""Each joint's axis, and the length of the link after it."""
GOAL = np.radians([30, 40, 50, 20, 0, 0])
"""One pose in which the gripper is at the spot."""
REACH, EPISODE_STEPS, PATIENCE = 0.03, 50, 8
TICKS, MODEL_NUMBER = 4095, 777
MODEL, HIGHEST, TORQUE, GOAL_POSITION, POSITION = 3, 11, 40, 42, 56
"""The addresses of an STS3215's registers."""
PING, READ, WRITE, SYNC_READ, SYNC_WRITE = 0x01, 0x02, 0x03, 0x82, 0x83


class Bus:
    """Six Feetech servos behind a pseudo-terminal. `on_goal` is called after each move that the driver asks for."""

    def __init__(self, on_goal: Callable[[], None] = lambda: None) -> None:
        self._ours, theirs = pty.openpty()
        tty.setraw(theirs)
        self.port, self.is_plugged_in, self._on_goal = os.ttyname(theirs), True, on_goal
        self.registers = {number: bytearray(256) for number in range(1, len(JOINTS) + 1)}
        self._write(MODEL, [MODEL_NUMBER] * len(JOINTS))
        self._write(HIGHEST, [TICKS] * len(JOINTS))
        for address in (POSITION, GOAL_POSITION):
            self.set_angles(address, np.zeros(len(JOINTS)))
        threading.Thread(target=self._serve, daemon=True).start()

    def angles(self, address: int) -> np.ndarray:
        ticks = [int.from_bytes(own[address : address + 2], "little") for own in self.registers.values()]
        return (np.array(ticks) / TICKS - 0.5) * 2 * np.pi

    def set_angles(self, address: int, angles: np.ndarray) -> None:
        self._write(address, np.clip((angles / (2 * np.pi) + 0.5) * TICKS, 0, TICKS).round().astype(int).tolist())

    def _write(self, address: int, values: list[int]) -> None:
        for own, value in zip(self.registers.values(), values, strict=True):
            own[address : address + 2] = value.to_bytes(2, "little")

    def _packets(self) -> Iterator[tuple[int, int, bytes]]:
        """A packet is two bytes of 255, an id, a length, an instruction, its arguments and a checksum."""
        with os.fdopen(self._ours, "rb", closefd=False) as line:
            while header := line.read(4):
                body = line.read(header[3])
                yield header[2], body[0], body[1:-1]

    def _serve(self) -> None:
        for number, instruction, arguments in self._packets():
            if not self.is_plugged_in:
                continue
            if instruction == SYNC_WRITE:
                address, size = arguments[:2]
                for at in range(2, len(arguments), size + 1):
                    self.registers[arguments[at]][address : address + size] = arguments[at + 1 : at + 1 + size]
                self._on_goal()
            elif instruction in (READ, SYNC_READ):
                address, size = arguments[:2]
                for each in arguments[2:] or [number]:
                    self._reply(each, self.registers[each][address : address + size])
            else:
                if instruction == WRITE:
                    self.registers[number][arguments[0] : arguments[0] + len(arguments) - 1] = arguments[1:]
                self._reply(number, b"")

    def _reply(self, number: int, data: bytes | bytearray) -> None:
        body = bytes([number, len(data) + 2, 0, *data])
        os.write(self._ours, b"\xff\xff" + body + bytes([~sum(body) & 255]))


class Physics:
    """An arm of the SO-101's proportions, whose joints follow their goals for a thirtieth of a second at each move."""

    def __init__(self) -> None:
        bodies, below = "", 0.0
        for name, (axis, length) in zip(JOINTS, LINKS, strict=True):
            bodies += f'<body pos="0 0 {below}">'
            bodies += f'<joint name="{name}" axis="{axis}" range="-110 110" damping="0.3" armature="0.003"/>'
            bodies += f'<geom type="capsule" fromto="0 0 0 0 0 {length}" size="0.012" contype="0" conaffinity="0"/>'
            below = length
        motors = "".join(f'<position joint="{name}" kp="30"/>' for name in JOINTS)
        world = f"<worldbody>{bodies}{'</body>' * len(JOINTS)}</worldbody><actuator>{motors}</actuator>"
        self._model = mujoco.MjModel.from_xml_string(f'<mujoco><option integrator="implicitfast"/>{world}</mujoco>')
        self.data = mujoco.MjData(self._model)
        self.data.qpos[:] = GOAL
        mujoco.mj_kinematics(self._model, self.data)
        self._spot = self.data.xpos[-1].copy()
        mujoco.mj_resetData(self._model, self.data)

    def follow(self, goal: np.ndarray) -> None:
        self.data.ctrl[:] = goal
        mujoco.mj_step(self._model, self.data, round(1 / 30 / self._model.opt.timestep))

    @property
    def distance(self) -> float:
        return float(np.linalg.norm(self.data.xpos[-1] - self._spot))


class Scene:
    """A follower arm, a leader arm, and the person who watches the one, holds the other and presses the keys."""

    def __init__(self, seed: int, demonstrations: int, corrects: bool) -> None:
        self._rng, self._demonstrations, self._corrects = np.random.default_rng(seed), demonstrations, corrects
        self.physics, self.follower, self._leader = Physics(), Bus(self._watch), Bus()
        self._keyboard, self._terminal = pty.openpty()
        self._start: np.ndarray | None = None
        self._aim: np.ndarray | None = None
        """The pose that the person is steering to, while they have control."""
        self._distances: list[float] = []
        self._is_judged, self._helps_for, self._quits = True, 0, False
        self.moves, self.episodes, self.was_helped = 0, 0, False

    def client(self, folder: Path, *options: str) -> subprocess.Popen[str]:
        """Start lerobot_arm.py on these two arms, with their calibration in `folder`."""
        ranges = {"drive_mode": 0, "homing_offset": 0, "range_min": 0, "range_max": TICKS}
        (folder / "arm.json").write_text(json.dumps({name: {"id": n, **ranges} for n, name in enumerate(JOINTS, 1)}))
        command = [sys.executable, str(Path(__file__).with_name("lerobot_arm.py"))]
        for role, kind, bus in (("robot", "so101_follower", self.follower), ("teleop", "so101_leader", self._leader)):
            own = {"type": kind, "port": bus.port, "id": "arm", "calibration_dir": folder}
            command += [f"--{role}.{key}={value}" for key, value in own.items()]
        command += ["--relative=true", f"--episode_steps={EPISODE_STEPS}", *options]
        return subprocess.Popen(command, stdin=self._terminal, stdout=subprocess.PIPE, text=True)

    def outcomes(self, client: subprocess.Popen[str], reset_s: float) -> Iterator[bool]:
        """Play the person, and yield for each episode whether it succeeded."""
        for line in client.stdout or ():
            if line.startswith("Reset") and not self._quits:
                time.sleep(reset_s)
                self._start = np.radians(self._rng.uniform([-40, -10, 0, -20, -10, -10], [10, 20, 40, 20, 10, 10]))
                self._aim = self._start
                self.press(" ")
            elif line.startswith(("Success", "Failure")):
                self._is_judged, self._aim = True, None
                self._leader.set_angles(POSITION, self.follower.angles(GOAL_POSITION))
                yield line.startswith("Success")
            elif line.startswith("The end"):
                self.press("\n")

    def quit(self, client: subprocess.Popen[str]) -> None:
        self._quits, self._is_judged, self._start = True, True, None
        self.press("q")
        list(self.outcomes(client, reset_s=0))

    def press(self, keys: str) -> None:
        os.write(self._keyboard, keys.encode())

    def _watch(self) -> None:
        self.moves += 1
        self.physics.follow(self.follower.angles(GOAL_POSITION))
        self.follower.set_angles(POSITION, self.physics.data.qpos)
        aim = self._aim
        if self._start is not None and abs(self.physics.data.qpos - self._start).max() < 0.03:
            self._begin()
        elif not self._is_judged:
            self._judge()
        is_steering = aim is not None and aim is self._aim  # Until then, the person keeps the leader in step.
        self._leader.set_angles(POSITION, aim if is_steering else self.follower.angles(GOAL_POSITION))

    def _begin(self) -> None:
        self.episodes += 1
        self._start, self._is_judged, self._distances = None, False, [self.physics.distance]
        self.was_helped = self.episodes <= self._demonstrations
        self._helps_for, self._aim = (EPISODE_STEPS, GOAL) if self.was_helped else (0, None)
        self.press("\n" if self.was_helped else " \n")

    def _judge(self) -> None:
        """The person takes over for a few steps whenever the gripper has stopped coming nearer."""
        self._distances.append(self.physics.distance)
        if self.physics.distance < REACH:
            self._is_judged, self._aim = True, None
            self.press("s")
        elif self._helps_for:
            self._helps_for -= 1
            self._distances = self._distances[-1:]
            if not self._helps_for:
                self._aim = None
                self.press(" ")
        elif self._corrects and self._has_stalled():
            self._helps_for, self._aim, self.was_helped = 2 * PATIENCE, GOAL, True
            self.press(" ")

    def _has_stalled(self) -> bool:
        return len(self._distances) > PATIENCE and self._distances[-1] > self._distances[-1 - PATIENCE] - 0.005


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", default="8000")
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--demonstrations", type=int, default=3, help="the first episodes, which the person drives")
    parser.add_argument("--corrections", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--fps", default="30", help="the physics do not depend on it")
    parser.add_argument("--reset-s", type=float, default=0.5, help="how long the person takes between episodes")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    scene = Scene(options.seed, options.demonstrations, options.corrections)
    with (
        tempfile.TemporaryDirectory() as folder,
        scene.client(Path(folder), f"--port={options.port}", f"--fps={options.fps}") as client,
    ):
        try:
            outcomes = itertools.islice(scene.outcomes(client, options.reset_s), options.episodes)
            for number, succeeded in enumerate(outcomes, 1):
                outcome = "success" if succeeded else "failure"
                print(f"episode {number}: {outcome}{' with help' * scene.was_helped}", flush=True)
        except KeyboardInterrupt:
            pass
        finally:
            scene.quit(client)
    raise SystemExit(client.returncode)


if __name__ == "__main__":
    main()
