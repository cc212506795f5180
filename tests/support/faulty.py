"""A simulator, a reward function and a loss that go wrong on cue.

The variable `FAULTS` holds JSON such as {"7": "raise"}: the 7th call raises. "7-" is every call from the 7th on. With
`FAULTS_ONCE`, a file's path, a fault strikes only while that file exists, and removes it.
"""

import ctypes
import json
import math
import os
import re
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np

import toy

calls = vars(toy).setdefault("calls", Counter())
"""It lives elsewhere, because Triga runs this file again for each function that it loads."""


def due(caller):
    """Count a call, carry out any fault that ends it, and return the name of any other."""
    calls[caller] += 1
    plan = json.loads(os.environ.get("FAULTS", "{}")) if caller in os.environ.get("FAULTS_IN", "step reward") else {}
    onward = (fault for at, fault in plan.items() if at.endswith("-") and calls[caller] >= int(at[:-1]))
    fault = plan.get(str(calls[caller])) or next(onward, None)
    if fault and (armed := os.environ.get("FAULTS_ONCE")):
        fault = fault if Path(armed).exists() else None
        Path(armed).unlink(missing_ok=True)
    time.sleep(float(os.environ.get("FAULTS_PACE_S", 0)))
    if fault == "raise":
        raise ZeroDivisionError("the user's own fault")
    if fault == "exit":
        sys.exit(0)
    if fault and fault.startswith("hang"):
        print("hanging", flush=True)
    if fault == "hang":
        time.sleep(1000)
    if fault == "hang with the GIL":
        re.match("(a+)+$", "a" * 60 + "b")
    if fault == "hang in C":  # No signal handler runs inside a call like this one.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        ctypes.CDLL(None).sleep(1000)
    return fault


class Faulty(toy.Walk):
    def reset(self, task, seed):
        super().reset(task, seed)
        self.fault = due("reset")

    def step(self, action):
        self.fault, outcome = due("step"), super().step(action)
        if os.environ.get("FAULTS_CHATTY"):
            print("stepped", flush=True)
        return outcome._replace(reward=math.nan) if self.fault == "nan reward" else outcome

    def observe(self):
        spoiled = {"nan": math.nan, "inf": -math.inf, "spike": 1e6}.get(self.fault)
        return super().observe() if spoiled is None else {"state": np.array([spoiled, 0], dtype=np.float32)}


def reward(solution_str):
    """It varies with the text, so that there is something to learn."""
    fault = due("reward")
    if fault in ("nan", "inf", "nan reward"):
        return math.inf if fault == "inf" else math.nan
    if fault == "array":
        return np.zeros((40, 40))
    return {"score": sum(map(ord, solution_str)) % 7 / 7, "note": math.nan}


def loss(ratio, advantage, logprob):
    return -ratio * advantage * (math.nan if due("loss") == "nan" else 1)
