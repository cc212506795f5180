"""The settings of `engine=vllm` and `engine=sglang`. Nothing here imports either, or torch."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import AsyncIterator, Collection, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from triga import UserError
from triga.config import Config, EngineConfig
from triga.schema import within
from triga_envs.errors import suggest

if TYPE_CHECKING:
    from pathlib import Path

    from triga.device import Compute
    from triga.engine import Engine
    from triga_reasoning.engines.batching import Backend
    from triga_reasoning.engines.model import Model

Command = tuple[list[str], dict[str, str]]
"""A program's arguments, and the variables to add to its environment."""


@dataclass
class StandaloneConfig(EngineConfig):
    memory_fraction: Annotated[float, within(0.01, 1)] = 0.7
    """Of each GPU, for the weights and the cache."""
    eager: bool = False
    """Capture no CUDA graphs: a quicker start, and slower decoding."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Further arguments for the engine, by its own names. They replace Triga's."""

    standalone = True
    variables: ClassVar[Mapping[str, str]]
    """They keep it from reporting its use, and from connecting outward to find its own address."""

    def conflicts(self, config: Config) -> Iterator[str]:
        if config.policy.name != "causal_lm":
            yield f"engine={self.name} runs language models, and not policy={config.policy.name}. Set engine=hf."
        elif config.algorithm.critic:
            yield (
                f"algorithm={config.algorithm.name} needs a critic's values, which engine={self.name} cannot give. "
                "Set engine=hf, or choose an algorithm without a critic, such as grpo."
            )

    def require(self) -> None:
        if not find_spec(self.name):
            raise UserError(
                f"engine={self.name} is not installed. In Triga's folder, run `bash requirements/install.sh reason "
                f"--engine {self.name}`. Or install the extra triga[agentic-{self.name}] in {sys.prefix}."
            )

    @asynccontextmanager
    async def start(self, config: Config, compute: Compute, *, sleeps: bool) -> AsyncIterator[Engine]:
        self.require()
        os.environ.update(self.environment())
        compute.allow_lending()  # new weights go on from here to the engine's own processes
        from triga_reasoning.engines.batching import BatchingEngine
        from triga_reasoning.engines.model import Model

        model = Model(config, compute)
        async with self.backend(model, sleeps=sleeps and compute.device.type == "cuda") as backend:
            yield BatchingEngine(model, backend)

    def environment(self) -> dict[str, str]:
        """`variables`, but for those that the user has set."""
        return {name: os.environ.get(name, value) for name, value in self.variables.items()}

    def check_kwargs(self, known: Collection[str]) -> None:
        for name in sorted(self.kwargs.keys() - set(known)):
            raise UserError(f"engine.kwargs.{name} is not an argument of engine={self.name}. {suggest(name, known)}")

    def backend(self, model: Model, *, sleeps: bool) -> Backend:
        """With `sleeps`, it allocates its memory so that it can give it back."""
        raise NotImplementedError

    def serve_command(self, folder: Path, host: str, port: int, api_key: str | None) -> Command:
        """The engine's own OpenAI server, for the model in `folder`."""
        raise NotImplementedError


@dataclass
class VLLMConfig(StandaloneConfig):
    name: str = "vllm"

    variables: ClassVar[Mapping[str, str]] = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def conflicts(self, config: Config) -> Iterator[str]:
        yield from super().conflicts(config)
        for section, temperature in (("rollout", config.rollout.temperature), ("eval", config.eval_temperature)):
            if temperature and not 0.01 <= temperature <= 2:
                yield f"{section}.temperature={temperature}, but engine=vllm samples only between 0.01 and 2."

    def arguments(self) -> dict[str, Any]:
        return {
            "tensor_parallel_size": self.tensor_parallel,
            "max_num_seqs": self.batch_decisions,
            "gpu_memory_utilization": self.memory_fraction,
            "enforce_eager": self.eager,
            **self.kwargs,
        }

    def backend(self, model: Model, *, sleeps: bool) -> Backend:
        from triga_reasoning.engines.vllm_backend import VLLM

        return VLLM(self, model, sleeps=sleeps)

    def serve_command(self, folder: Path, host: str, port: int, api_key: str | None) -> Command:
        arguments = {"host": host, "port": port} | self.arguments()
        negated = [f"--no-{name.replace('_', '-')}" for name, value in arguments.items() if value is False]
        argv = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *_flags(arguments), *negated]
        return argv, self.environment() | ({"VLLM_API_KEY": api_key} if api_key else {})


@dataclass
class SGLangConfig(StandaloneConfig):
    name: str = "sglang"

    variables: ClassVar[Mapping[str, str]] = {"SGLANG_HOST_IP": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def arguments(self) -> dict[str, Any]:
        return {
            "tp_size": self.tensor_parallel,
            "max_running_requests": self.batch_decisions,
            "mem_fraction_static": self.memory_fraction,
            "disable_prefill_cuda_graph": self.eager,
            "disable_decode_cuda_graph": self.eager,
            **self.kwargs,
        }

    def backend(self, model: Model, *, sleeps: bool) -> Backend:
        from triga_reasoning.engines.sglang_backend import SGLang

        return SGLang(self, model, sleeps=sleeps)

    def serve_command(self, folder: Path, host: str, port: int, api_key: str | None) -> Command:
        arguments = {"model_path": folder, "host": host, "port": port, "api_key": api_key} | self.arguments()
        return [sys.executable, "-m", "sglang.launch_server", *_flags(arguments)], self.environment()


def _flags(arguments: Mapping[str, Any]) -> Iterator[str]:
    """Keywords as a command line. Those that are false or unset are left out."""
    for name, value in arguments.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            yield flag
        elif isinstance(value, list):
            yield from (flag, *map(str, value))
        elif value is not None and value is not False:
            yield f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"
