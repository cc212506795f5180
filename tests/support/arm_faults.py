"""In LeRobot's venv: brings about a fault in the simulated arm's third episode, and prints what followed.

usage: python arm_faults.py EXAMPLES PORT RUN_PID FAULT
"""

import json
import os
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

sys.path.append(sys.argv[1])
from simulated_arm import GOAL_POSITION, POSITION, TORQUE, Scene

port, run, fault = sys.argv[2:]


class Watched(Scene):
    largest_step, moves_in_third, moves_at_fault = 0.0, 0, None

    held_at_the_end = False

    def press(self, keys):
        if keys == "\n" and self.moves_at_fault:
            super().press("q")
            time.sleep(0.3)
            self.held_at_the_end = all(own[TORQUE] for own in self.follower.registers.values())
        if keys == " \n" and is_unfit:
            self.moves_at_fault = self.moves
        super().press(keys)

    def _watch(self):
        step = self.follower.angles(GOAL_POSITION) - self.follower.angles(POSITION)
        self.largest_step = max(self.largest_step, np.degrees(abs(step[:-1]).max()))  # The gripper is in percent.
        super()._watch()
        self.moves_in_third += self.episodes == 3
        if self.moves_in_third == 4:
            self.moves_at_fault = self.moves
            faults[fault]()


def all_but_the_first(reply, number, data):
    if number != 1:
        reply(number, data)


is_unfit = fault == "aim far away"
scene = Watched(seed=0, demonstrations=0 if is_unfit else 3, corrects=False)
faults = {
    "kill the client": lambda: client.kill(),
    "stop the client": lambda: client.terminate(),
    "kill the run": lambda: os.kill(int(run), signal.SIGKILL),
    "stop the run": lambda: os.kill(int(run), signal.SIGTERM),
    "press q": lambda: scene.press("q"),
    "lose a servo": lambda: setattr(scene.follower, "_reply", partial(all_but_the_first, scene.follower._reply)),
    "unplug the bus": lambda: setattr(scene.follower, "is_plugged_in", False),
}
options = [f"--port={port}", f"--relative={not is_unfit}".lower()]
with tempfile.TemporaryDirectory() as folder, scene.client(Path(folder), *options) as client:
    outcomes = list(scene.outcomes(client, reset_s=0.1))
scene.follower.is_plugged_in = True
time.sleep(0.5)
powered = any(own[TORQUE] for own in scene.follower.registers.values())
report = {"outcomes": outcomes, "code": client.returncode, "powered": powered, "largest_step": scene.largest_step}
print(json.dumps(report | {"held": scene.held_at_the_end, "later_moves": scene.moves - scene.moves_at_fault}))
