"""A run with `env=remote` in a process of its own, and a robot for it: a point that must come to the origin."""

import re
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import numpy as np

from serving import client, packed, unpacked

POINT = ["env.observations={state:[2]}", "env.action_low=[-5,-5]", "env.action_high=[5,5]", "policy.width=64"]
ARM = ["env.observations={state:[6]}", f"env.action_low={[-3] * 6}", f"env.action_high={[3] * 6}"]
STEPS, REACH = 15, 12.0


@contextmanager
def training(folder, *arguments, **options):
    """Yields the run's `port`, its `process`, and the lines that it has `said`."""
    command = [sys.executable, "-m", "triga", "train", *map(str, arguments), "env.port=0", f"run.dir={folder}"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **options) as process:
        said = []
        try:
            while not (found := re.search(r"ws://127\.0\.0\.1:(\d+)", "".join(said))):
                said.append(process.stderr.readline())
                assert said[-1], "".join(said)
            (reader := threading.Thread(target=said.extend, args=[process.stderr])).start()
            yield SimpleNamespace(port=int(found[1]), process=process, said=said)
        finally:
            process.terminate()
            process.wait()
        reader.join()
        assert "Traceback" not in "".join(said), "".join(said)


class Caller:
    """What openpi's client does, with none of its dependencies."""

    def __init__(self, port, key=None):
        self.connection = client(port, key).__enter__()
        self.metadata = unpacked(self.connection.recv())

    def infer(self, request):
        self.connection.send(packed(request))
        if isinstance(reply := self.connection.recv(), str):
            raise RuntimeError(reply)
        return unpacked(reply)


def towards_the_origin(position):
    return np.clip(-position, -5, 5)


def episode(policy, rng, helps=lambda step: False, pay_per_mm=0.0):
    """Run one, in millimetres. Return whether it succeeded, and the commands that ran."""
    angle = rng.uniform(0, 2 * np.pi)
    position, ran = rng.uniform(30, 50) * np.array([np.cos(angle), np.sin(angle)]), []
    report = {"episode_start": True}
    while True:
        commands = policy.infer({"observation/state": position, **report})["actions"]
        if report.get("done"):
            return report["success"], np.concatenate(ran)
        report = {}
        if helps(len(ran)):
            commands = towards_the_origin(position)[None]
            report = {"executed": commands, "intervened": True}
        before, position, ran = position, position + commands.sum(0), [*ran, commands]
        progress = pay_per_mm * (np.linalg.norm(before) - np.linalg.norm(position))
        success = bool(np.linalg.norm(position) < REACH)
        report |= {"reward": success + progress, "success": success, "done": success or len(ran) == STEPS}
        report["truncated"] = report["done"] and not success


def main(port):
    """In a venv that has the real openpi-client: print whether each episode succeeded, until the run ends."""
    from openpi_client.websocket_client_policy import WebsocketClientPolicy
    from websockets import ConnectionClosed

    policy, rng = WebsocketClientPolicy("127.0.0.1", port), np.random.default_rng(0)
    with suppress(RuntimeError, ConnectionClosed):
        while True:
            print(int(episode(policy, rng, pay_per_mm=0.02)[0]), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
