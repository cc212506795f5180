"""The toy simulators as `env=walk` and `env=signal`. `python -m walk` is the `triga` command with them."""

from dataclasses import dataclass

from toy import Signal, Walk, Wide
from triga import recipes
from triga.config import EnvConfig
from triga_envs.child import Launch
from triga_envs.host import ProcessEnv
from triga_envs.rules import Rules
from triga_envs.slots import Slots


class InlineEnv:
    """Simulators in the test's own process, where it can look at them."""

    restarts = 0

    def __init__(self, make, slots, rules=Rules(2)):  # noqa: B008
        self.simulators = [make() for _ in range(slots)]
        self._slots = Slots(dict(enumerate(self.simulators)), rules)
        self.spec = self._slots.spec

    async def reset(self, slots, starts):
        return self._slots.reset(slots, starts)

    async def step(self, slots, chunks):
        return self._slots.step(slots, chunks)

    async def demonstrate(self, slots):
        return self._slots.demonstrate(slots)

    async def close(self):
        pass


@dataclass
class WalkConfig(EnvConfig):
    name: str = "walk"
    chunk: int = 2

    processes: int = 0
    timeout_s: float = 60
    gpu: bool = False
    wide: bool = False

    @property
    def uses_gpu(self):
        return self.gpu

    async def start(self, config, allotment):
        if self.processes:
            launch = Launch(timeout_s=self.timeout_s)
            return await ProcessEnv.start(Walk, Rules(self.chunk), allotment.slots, self.processes, launch)
        return InlineEnv(Wide if self.wide else Walk, allotment.slots, Rules(self.chunk))


@dataclass
class SignalConfig(EnvConfig):
    name: str = "signal"
    chunk: int = 1
    steps: int = 1

    async def start(self, config, allotment):
        return InlineEnv(lambda: Signal(self.steps), allotment.slots, Rules(self.chunk))


recipes.register("env", WalkConfig)
recipes.register("env", SignalConfig)

if __name__ == "__main__":
    import walk  # noqa: F401  registers the classes under a name that workers can import
    from triga.cli import main

    raise SystemExit(main())
