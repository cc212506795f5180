"""The toy simulators as `env=walk` and `env=signal`. `python -m walk` is the `triga` command with them."""

from dataclasses import dataclass

from faulty import Faulty
from toy import Signal, Walk, Wide
from triga.builders import EnvBuilder
from triga.config import EnvConfig, recipes
from triga_envs.host.child import ProcessOptions
from triga_envs.host.process_env import ProcessEnv
from triga_envs.host.rules import Rules
from triga_envs.host.slots import Slots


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

    async def supervise(self, slots, chunks, takes_over):
        return self._slots.supervise(slots, chunks, takes_over)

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
    faulty: bool = False

    builder = "walk:WalkBuilder"

    @property
    def uses_gpu(self):
        return self.gpu


class WalkBuilder(EnvBuilder):
    async def start(self, resources):
        settings = self.settings
        kind = Faulty if settings.faulty else Wide if settings.wide else Walk
        if settings.processes:
            launch = ProcessOptions(timeout_s=settings.timeout_s)
            return await ProcessEnv.start(kind, Rules(settings.chunk), resources.slots, settings.processes, launch)
        return InlineEnv(kind, resources.slots, Rules(settings.chunk))


@dataclass
class SignalConfig(EnvConfig):
    name: str = "signal"
    chunk: int = 1
    steps: int = 1

    builder = "walk:SignalBuilder"


class SignalBuilder(EnvBuilder):
    async def start(self, resources):
        return InlineEnv(lambda: Signal(self.settings.steps), resources.slots, Rules(self.settings.chunk))


recipes.register("env", WalkConfig)
recipes.register("env", SignalConfig)

if __name__ == "__main__":
    import walk  # noqa: F401  registers the classes under a name that workers can import
    from triga.cli import command

    raise SystemExit(command())
