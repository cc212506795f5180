"""Drives one of LeRobot's arms with a policy that Triga is training. It has never run on hardware.

It runs in LeRobot's own venv, after `pip install --no-deps openpi-client && pip install msgpack websockets`:

    python lerobot_arm.py --robot.type=so101_follower --robot.port=/dev/ttyACM0 --robot.id=mine \
        --teleop.type=so101_leader --teleop.port=/dev/ttyACM1 --teleop.id=mine

Keys: Enter starts an episode. Space takes over, or hands back. s is success, f is failure, and q quits.
Without a leader arm, 1 to 9 choose a joint while you have taken over, and + and - move it.
"""

import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import draccus
import numpy as np
from lerobot.cameras import opencv  # noqa: F401  Each of these imports adds its types to the command line.
from lerobot.robots import Robot, RobotConfig, koch_follower, make_robot_from_config, so_follower  # noqa: F401
from lerobot.teleoperators import Teleoperator, TeleoperatorConfig, make_teleoperator_from_config, so_leader  # noqa: F401
from openpi_client.websocket_client_policy import WebsocketClientPolicy


@dataclass
class Options:
    robot: RobotConfig
    """Name its cameras as the policy does: image, wrist_image."""
    teleop: TeleoperatorConfig | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    fps: float = 30
    episode_steps: int = 300
    max_step: float = 3
    """The furthest that a joint is sent from where it is, in the arm's units, such as degrees."""
    relative: bool = False
    """Whether the policy's actions are changes of the joints' positions. LeRobot's data sets have the positions."""
    prompt: str = ""


class Person:
    """What the person has asked for with the keyboard, and where they want the arm."""

    def __init__(self, leader: Teleoperator | None, joints: list[str], max_step: float) -> None:
        self._leader, self._joints, self._max_step = leader, joints, max_step
        self._chosen, self._nudge = 0, np.zeros(len(joints))
        self.has_control = self.is_ready = False
        self.verdict: str | None = None

    def read_keys(self) -> None:
        while select.select([sys.stdin], [], [], 0)[0]:
            key = os.read(sys.stdin.fileno(), 1).decode(errors="ignore")
            if key in ("q", ""):
                raise SystemExit(0)
            if key == "\n":
                self.is_ready, self.has_control, self.verdict = True, False, None
            elif key == " ":
                self.has_control = not self.has_control
            elif key in "sf":
                self.verdict = key
            elif key in "123456789"[: len(self._joints)]:
                self._chosen = int(key) - 1
            elif key in "+-" and self.has_control:
                self._nudge[self._chosen] = self._max_step if key == "+" else -self._max_step

    def target(self, held: np.ndarray) -> np.ndarray:
        """`held` is where the arm was last sent, which does not sag as its measured position does."""
        if self._leader:
            pose = self._leader.get_action()
            return np.array([pose[joint] for joint in self._joints])
        nudge, self._nudge = self._nudge, np.zeros_like(self._nudge)
        return held + nudge


class Arm:
    """A robot that is moved a limited way at a time, at a steady rate."""

    def __init__(self, robot: Robot, options: Options) -> None:
        self._robot, self._options, self.joints = robot, options, list(robot.action_features)
        self._due = time.monotonic()
        self.look()
        self.held = self.position

    def look(self) -> None:
        self.seen = self._robot.get_observation()
        self.position = np.array([self.seen[joint] for joint in self.joints])

    def move(self, target: np.ndarray) -> np.ndarray:
        """Take one step towards the target, and return the action that ran, as the policy would have given it."""
        if not np.isfinite(target).all():
            raise ValueError(f"{target} is no place for an arm.")
        before, limit = self.position, self._options.max_step
        limited = np.clip(target, before - limit, before + limit)
        sent = self._robot.send_action(dict(zip(self.joints, limited.tolist(), strict=True)))
        self.held = np.array([sent[joint] for joint in self.joints])
        self.wait()
        return self.held - before if self._options.relative else self.held

    def wait(self) -> None:
        """Wait for the next tick, and look. Time that has been lost is never made up by hurrying."""
        self._due = max(self._due, time.monotonic() - 0.5 / self._options.fps) + 1 / self._options.fps
        time.sleep(max(0.0, self._due - time.monotonic()))
        self.look()


def wait_for_reset(arm: Arm, person: Person) -> None:
    print("Reset the scene, and press Enter. Space lets you move the arm.", flush=True)
    person.is_ready = person.has_control = False
    while not person.is_ready:
        if person.has_control:
            arm.move(person.target(arm.held))
        else:
            arm.wait()
        person.read_keys()


def run_episode(policy: WebsocketClientPolicy, arm: Arm, person: Person, options: Options) -> None:
    report: dict[str, Any] = {"episode_start": True}
    cameras, steps = [key for key in arm.seen if key.endswith("image")], 0
    while True:
        frames = {f"observation/{camera}": arm.seen[camera] for camera in cameras}
        request = {"observation/state": arm.position, "prompt": options.prompt, **frames, **report}
        chunk = policy.infer(request)["actions"]
        if report.get("done"):
            print(f"{'Success' if report['success'] else 'Failure'} after {steps} steps.", flush=True)
            return
        arm.look()  # The answer may have taken a while.
        person.read_keys()
        executed, intervened = [], person.has_control
        for action in chunk[: options.episode_steps - steps]:
            target = person.target(arm.held) if intervened else action + arm.position * options.relative
            executed.append(arm.move(target))
            person.read_keys()
            if person.verdict or person.has_control != intervened:
                break
        steps, success = steps + len(executed), person.verdict == "s"
        truncated = steps == options.episode_steps and not person.verdict
        report = {"executed": np.array(executed), "intervened": intervened, "reward": float(success)}
        report |= {"success": success, "done": bool(person.verdict) or truncated, "truncated": truncated}


@contextmanager
def single_keys() -> Iterator[None]:
    """Have a terminal give each key as it is pressed."""
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


@draccus.wrap()
def main(options: Options) -> None:
    """Whatever ends it, the arm is disconnected, which turns its motors off. So it must be free to sink."""
    policy = WebsocketClientPolicy(options.host, options.port, os.environ.get("TRIGA_API_KEY"))
    robot = make_robot_from_config(options.robot)
    leader = make_teleoperator_from_config(options.teleop) if options.teleop else None
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        for device in filter(None, (leader, robot)):
            stack.enter_context(device)
        stack.enter_context(single_keys())
        arm = Arm(robot, options)
        person = Person(leader, arm.joints, options.max_step)
        while True:
            wait_for_reset(arm, person)
            run_episode(policy, arm, person, options)


if __name__ == "__main__":
    main()
