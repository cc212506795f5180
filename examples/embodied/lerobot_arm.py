"""Drives one of LeRobot's arms with a policy that Triga is training. It has never run on hardware.

It runs in LeRobot's own venv, after `pip install --no-deps openpi-client && pip install msgpack websockets`:

    python lerobot_arm.py --robot.type=so101_follower --robot.port=/dev/ttyACM0 --robot.id=mine \
        --teleop.type=so101_leader --teleop.port=/dev/ttyACM1 --teleop.id=mine --relative=false

Keys: Space takes over, or hands back. Enter starts an episode, with whoever has control: press Space first to
demonstrate. s is success, f is failure, and q quits.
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
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import draccus
import numpy as np
from lerobot.cameras import opencv  # noqa: F401  Each of these imports adds its types to the command line.
from lerobot.robots import Robot, RobotConfig, koch_follower, make_robot_from_config, so_follower  # noqa: F401
from lerobot.teleoperators import (  # noqa: F401
    Teleoperator,
    TeleoperatorConfig,
    koch_leader,
    make_teleoperator_from_config,
    so_leader,
)
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets import ConnectionClosedOK


@dataclass
class Options:
    robot: RobotConfig
    """Name its cameras as the policy does: image, wrist_image."""
    relative: bool
    """Whether the policy's actions are changes of the joints' positions. LeRobot's data sets have the positions."""
    teleop: TeleoperatorConfig | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    fps: float = 30
    episode_steps: int = 300
    max_step: float = 3
    """The furthest that a joint is sent from where it is, in the arm's units, such as degrees."""
    max_aim: float = 25
    """The furthest from where it is that the policy may aim a joint. Beyond that, the arm is held, and all ends."""
    prompt: str = ""


class UnfitPolicyError(Exception):
    """The policy aims where no policy for this arm would."""


class Person:
    """What the person has asked for with the keyboard, and where they want the arm."""

    def __init__(self, leader: Teleoperator | None, joints: list[str], max_step: float) -> None:
        self._leader, self._joints, self._max_step = leader, joints, max_step
        self._chosen, self._nudge = 0, np.zeros(len(joints))
        self._leader_offset: np.ndarray | None = None
        self.has_control = self.is_ready = self.quits = False
        self.verdict: str | None = None

    def read_keys(self) -> None:
        while select.select([sys.stdin], [], [], 0)[0]:
            key = os.read(sys.stdin.fileno(), 1)
            if key == b"":
                raise SystemExit(1)
            if key == b"q":
                self.quits = True
            elif key == b"\n" and not self.is_ready:
                self.is_ready, self.verdict = True, None
            elif key == b" ":
                self.has_control, self._leader_offset = not self.has_control, None
            elif key in b"sf":
                self.verdict = key.decode()
            elif key in b"123456789"[: len(self._joints)]:
                self._chosen = int(key) - 1
            elif key in b"+-" and self.has_control:
                self._nudge[self._chosen] = self._max_step if key == b"+" else -self._max_step

    def target(self, held: np.ndarray) -> np.ndarray:
        """`held` is where the arm was last sent, which does not sag as its measured position does.

        It follows how the leader has moved since the person took over, wherever that was lying then.
        """
        if self._leader:
            reading = self._leader.get_action()
            pose = np.array([reading[joint] for joint in self._joints])
            if self._leader_offset is None:
                self._leader_offset = held - pose
            return pose + self._leader_offset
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


def wait_for_key(arm: Arm, person: Person, request: str, *, can_quit: bool = True) -> None:
    """Hold the arm, or let the person move it, until they press Enter, or q if they `can_quit`."""
    person.read_keys()  # An Enter from before this moment does not count.
    print(f"{request} Space lets you move the arm.", flush=True)
    person.is_ready = person.has_control = False
    while not (person.is_ready or (person.quits and can_quit)):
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
        reply = policy.infer(request)
        if report.get("done"):
            print(f"{'Success' if report['success'] else 'Failure'} after {steps} steps.", flush=True)
            return
        arm.look()  # The answer may have taken a while.
        person.read_keys()
        is_paid = bool(reply.get("success"))  # The run's classifier has seen a success, and has paid for it.
        if is_paid and not person.verdict:
            person.verdict = "s"
        executed, intervened = [], person.has_control
        if not (intervened or options.relative):
            check_aim(reply["actions"][0], arm, options)
        for action in reply["actions"][: options.episode_steps - steps]:
            target = person.target(arm.held) if intervened else action + arm.position * options.relative
            executed.append(arm.move(arm.held if person.verdict or person.quits else target))
            person.read_keys()
            if person.verdict or person.quits or person.has_control != intervened:
                break
        steps, success = steps + len(executed), person.verdict == "s"
        truncated = (steps == options.episode_steps or person.quits) and not person.verdict
        report = {"executed": np.array(executed), "intervened": intervened, "reward": float(success and not is_paid)}
        report |= {"success": success, "done": bool(person.verdict) or truncated, "truncated": truncated}


def run_episodes(policy: WebsocketClientPolicy, arm: Arm, person: Person, options: Options) -> None:
    """Go on until the person quits, or the run has ended."""
    try:
        while not person.quits:
            wait_for_key(arm, person, "Reset the scene, and press Enter.")
            if not person.quits:
                run_episode(policy, arm, person, options)
    except (RuntimeError, ConnectionClosedOK) as error:
        if isinstance(error, RuntimeError) and "the run has stopped" not in str(error):
            raise


def check_aim(target: np.ndarray, arm: Arm, options: Options) -> None:
    """A gripper is left out, since it grips by aiming past what it holds."""
    distance = abs(target - arm.position) * [not joint.startswith("gripper") for joint in arm.joints]
    if distance.max() > options.max_aim:
        raise UnfitPolicyError(
            f"The policy aims {arm.joints[distance.argmax()]} {distance.max():.0f} away, which is over --max_aim. "
            "Check its exploration noise, its units, and that it has seen this pose."
        )


def check_fit(metadata: dict[str, Any], robot: Robot, options: Options) -> None:
    """Refuse, while the motors are still off, a policy that is for another arm or another kind of action."""
    joints, names = list(robot.action_features), metadata.get("action_names") or []
    if metadata["actions"][1] != len(joints) or (sorted(names) == sorted(joints) and list(names) != joints):
        raise SystemExit(f"The policy moves {names or metadata['actions'][1]}, and the arm's joints are {joints}.")
    for key in metadata["reads"]:
        if key.endswith("image") and (camera := key.removeprefix("observation/")) not in robot.observation_features:
            raise SystemExit(f"The policy reads a camera named {camera}. Add it to --robot.cameras.")
    low, high = (np.array(metadata.get(name, np.nan), float) for name in ("action_low", "action_high"))
    gives_changes = (np.maximum(-low, high) <= options.max_step).all()
    if options.relative and not gives_changes:
        raise SystemExit(f"--relative=true needs bounds within --max_step, and the policy's are {low} to {high}.")
    if gives_changes and not options.relative:
        raise SystemExit(f"The policy's actions are from {low} to {high}, so they are changes. Set --relative=true.")


def connect(options: Options) -> WebsocketClientPolicy:
    print(f"Waiting for the policy at {options.host}, port {options.port}.", flush=True)
    while True:
        with suppress(ConnectionRefusedError):
            return WebsocketClientPolicy(options.host, options.port, os.environ.get("TRIGA_API_KEY"))
        time.sleep(1)


def turn_motors_off(robot: Any) -> None:
    """LeRobot's own `disconnect` gives up at the first servo that does not answer."""
    for motor in robot.bus.motors:
        with suppress(Exception):
            robot.bus.port_handler.is_using = False
            robot.bus.disable_torque(motor)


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
    """An error turns the motors off at once, so the arm must be free to sink. Any other end waits for a key."""
    policy = connect(options)
    robot = make_robot_from_config(options.robot)
    check_fit(policy.get_server_metadata(), robot, options)
    leader = make_teleoperator_from_config(options.teleop) if options.teleop else None
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    with ExitStack() as stack:
        if leader:
            stack.enter_context(leader)
        stack.callback(lambda: robot.is_connected and robot.disconnect())
        stack.callback(turn_motors_off, robot)
        robot.connect()
        stack.enter_context(single_keys())
        arm = Arm(robot, options)
        person = Person(leader, arm.joints, options.max_step)
        code = 0
        try:
            run_episodes(policy, arm, person, options)
        except UnfitPolicyError as error:
            print(error, file=sys.stderr, flush=True)
            code = 1
        wait_for_key(arm, person, "The end. Rest the arm, and press Enter to turn its motors off.", can_quit=False)
    sys.exit(code)


if __name__ == "__main__":
    main()
