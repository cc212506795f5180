"""One worker's process under Ray, and the handle by which others call into it. Importing this loads no torch."""

import faulthandler
import logging
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Concatenate

import psutil
import ray

from triga.cluster.ray_node import last_lines, restore_surroundings
from triga.config.references import redact
from triga.results import progress
from triga.workers.handle import Local, P
from triga.workers.trace import Heartbeat, Tracer
from triga_envs.errors import Fault, RunError, UserError
from triga_envs.output import lossy_stream


@dataclass(frozen=True)
class Setup:
    """What a Ray worker's process needs to start: its name, cores, environment and log."""

    name: str
    whereabouts: str
    cores: int
    env: Mapping[str, str]
    defaults: Mapping[str, str]
    """Environment variables for the worker, which it gets only where its node has not set them."""
    cwd: Path
    log: Path


@dataclass
class WorkerContext:
    """What the objects in one worker share."""

    cores: int
    tracer: Tracer = field(default_factory=Tracer)
    stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    objects: dict[str, Local[Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Failure:
    """An error that a call returns and does not raise, so that Ray wraps no traceback of its own around it."""

    error: Exception


class _Warnings(logging.Handler):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__(logging.WARNING)
        self._tracer = tracer

    def emit(self, record: logging.LogRecord) -> None:
        message = redact(record.getMessage())  # The runner does not know the keys that only this worker has read.
        print(f"warning: {message}", file=sys.stderr)
        self._tracer.warnings.append(message)


class Host:
    """The Ray actor that holds one worker's objects, and calls their methods for other processes."""

    def __init__(self, setup: Setup) -> None:
        os.environ.update({**_interfaces(), **setup.defaults, **os.environ, **setup.env})
        restore_surroundings(setup.cwd)
        with setup.log.open("ab") as log:
            for descriptor in (1, 2):
                os.dup2(log.fileno(), descriptor)
        sys.stdout = sys.stderr = lossy_stream(2, "utf-8")
        faulthandler.enable()
        print(f"{setup.name}: pid {os.getpid()}, {setup.whereabouts}")
        self._name, self._context = setup.name, WorkerContext(setup.cores)
        self._context.objects[""] = Local(self._context)
        logging.getLogger("triga").addHandler(_Warnings(self._context.tracer))
        logging.getLogger("triga").propagate = False
        progress.listeners.append(self._context.tracer.announce)

    async def call(self, name: str, method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return await self._context.objects[name].call(method, *args, **kwargs)
        except Exception as error:
            text = redact(traceback.format_exc().rstrip())
            print(text)
            return _Failure(self._explain(error, text))

    @ray.method(concurrency_group="heartbeat")
    def heartbeat(self) -> Heartbeat:
        """Report what the worker is doing. This has a thread of its own, so that it answers during any call."""
        return self._context.tracer.heartbeat()

    def _explain(self, error: Exception, text: str) -> Exception:
        if isinstance(error, UserError) or getattr(error, "located", False):
            return error
        if isinstance(error, RunError):
            error.args = (f"{self._name}: {error}",)
            return _located(error)
        # Trouble with a peer or a GPU may pass. Any other exception would only be raised again.
        passing = {"RayError", "DistError", "AcceleratorError"} & {kind.__name__ for kind in type(error).__mro__}
        lost_peer = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
        return _located((Fault if passing or lost_peer else RunError)(f"{self._name} failed:\n{text}"))


_MOST_OPEN_CALLS = 2**20
"""A paused engine holds a call open for each slot. At Ray's own limit of 1,000, the call to resume would not start."""
_HOST = ray.remote(num_cpus=0, max_concurrency=_MOST_OPEN_CALLS, concurrency_groups={"heartbeat": 1})(Host)  # type: ignore[call-overload]


def _located(error: Exception) -> Exception:
    """Mark an error that names its worker, so that others pass it on as it is."""
    error.located = True  # type: ignore[attr-defined]
    return error


def _interfaces() -> dict[str, str]:
    """Have collectives use the network that Ray uses. Left alone, gloo takes whatever the host's name resolves to."""
    ip = ray.util.get_node_ip_address()
    looped = ip.startswith("127.")
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == ("127.0.0.1" if looped else ip) for address in addresses):
            return {"GLOO_SOCKET_IFNAME": name} | ({"NCCL_SOCKET_IFNAME": name} if looped else {})
    return {}


@dataclass(frozen=True)
class Remote:
    """A handle to one object in a Ray worker, or without a `target` to its `WorkerContext`. Other workers can use
    it."""

    actor: Any
    name: str
    log: Path
    target: str = ""

    @classmethod
    def spawn(cls, setup: Setup, strategy: Any) -> "Remote":
        """Start a worker in the placement group.

        Ray's own count of GPUs is the placement group's. Inside it, the plan says who sees which.
        """
        return cls(_HOST.options(scheduling_strategy=strategy).remote(setup), setup.name, setup.log)

    def at(self, target: str) -> "Remote":
        return replace(self, target=target)

    async def call(self, method: Callable[Concatenate[Any, P], Any], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return await self._answer(self.actor.call.remote(self.target, method, args, kwargs))

    async def heartbeat(self) -> Heartbeat:
        return await self._answer(self.actor.heartbeat.remote())

    async def _answer(self, reference: Any) -> Any:
        try:
            result = await reference
        except ray.exceptions.RayTaskError as error:  # the call itself could not be unpickled there
            raise _located(RunError(f"{self.name} failed:\n{error.traceback_str}")) from None
        except ray.exceptions.RayError as error:
            memory = " Ray killed it because its node ran low on memory." if "on memory" in str(error) else ""
            tail = last_lines(self.log, since=f"{self.name}: pid")
            raise _located(Died(f"{self.name} died.{memory} The end of {self.log}:\n{tail}")) from None
        if isinstance(result, _Failure):
            raise result.error
        return result


def call_and_wait(actor: Any, function: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    """Call a function on a worker's `WorkerContext`. Return one that waits for its result, in any thread."""
    future = actor.call.remote("", function, args, {}).future()

    def wait() -> Any:
        if isinstance(result := future.result(), _Failure):
            raise result.error
        return result

    return wait


class Died(Fault):
    """The fault of a worker whose process is gone."""
