"""The settings of `engine=vllm` and `engine=sglang`. Nothing here imports either, or torch."""

from __future__ import annotations

import json
import os
import shutil
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, ClassVar

from triga import UserError
from triga.config import Config, EngineConfig
from triga.config.schema import within
from triga_envs.errors import suggest
from triga_envs.machine import without_expandable_segments

_MOST_SGLANG_STOPS = 32

Command = tuple[list[str], dict[str, str]]
"""A program's arguments, and the variables to add to its environment."""


@dataclass
class StandaloneConfig(EngineConfig):
    """The settings that `engine=vllm` and `engine=sglang` share."""

    memory_fraction: Annotated[float, within(0.01, 1)] = 0.7
    """The share of each GPU's memory that the engine takes for its weights and its cache."""
    eager: bool = False
    """Whether the engine does without CUDA graphs, which makes it start sooner and decode more slowly."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Further arguments for the engine, under its own names. They replace those that Triga gives."""

    builder = "triga_reasoning.builders:StandaloneEngineBuilder"
    standalone = True
    backend: ClassVar[str]
    """`module:Class` of its `Backend`."""
    variables: ClassVar[Mapping[str, str]]
    """Environment variables that keep it from reporting its use, and from connecting outward to find its own
    address."""

    def validate(self, config: Config) -> Iterator[str]:
        if config.policy.name != "causal_lm":
            yield f"engine={self.name} runs language models, and not policy={config.policy.name}. Set engine=hf."
        elif config.rollout.horizon:
            yield (
                f"rollout.horizon needs the critic's value where it cuts an episode, which engine={self.name} cannot "
                "give. Set rollout.horizon=null, or engine=hf."
            )

    def require(self) -> None:
        if not find_spec(self.name):
            raise UserError(
                f"engine={self.name} is not installed. In Triga's folder, run `bash requirements/install.sh reason "
                f"--engine {self.name}`. Or install the extra triga[agentic-{self.name}] in {sys.prefix}."
            )

    def environment(self) -> dict[str, str]:
        """Return the engine's environment variables, where the user's own take precedence.

        Neither engine works with torch's expandable segments.

        They run `ninja` by name, which pip puts beside this interpreter, where the PATH need not lead.
        """
        chosen = {name: os.environ.get(name, value) for name, value in self.variables.items()}
        path = os.pathsep.join([os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")])
        return chosen | without_expandable_segments() | {"PATH": path}

    def check_kwargs(self, known: Collection[str]) -> None:
        for name in sorted(self.kwargs.keys() - set(known)):
            raise UserError(f"engine.kwargs.{name} is not an argument of engine={self.name}. {suggest(name, known)}")

    def serve_command(self, folder: Path, host: str, port: int, api_key: str | None) -> Command:
        """Return the engine's own OpenAI server, for the model in `folder`."""
        raise NotImplementedError


@dataclass
class VLLMConfig(StandaloneConfig):
    """The settings of `engine=vllm`."""

    name: str = "vllm"

    backend = "triga_reasoning.engines.vllm_backend:VLLM"
    variables: ClassVar[Mapping[str, str]] = {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        for section, temperature in (("rollout", config.rollout.temperature), ("eval", config.eval_temperature)):
            if temperature and not 0.01 <= temperature <= 2:
                yield f"{section}.temperature={temperature}, but engine=vllm samples only between 0.01 and 2."

    def environment(self) -> dict[str, str]:
        """Return vLLM's environment variables.

        FlashInfer's sampler is compiled by nvcc when it first runs. vLLM's own needs no compiler.
        """
        chosen = "VLLM_USE_FLASHINFER_SAMPLER" in os.environ or shutil.which("nvcc")
        return super().environment() | ({} if chosen else {"VLLM_USE_FLASHINFER_SAMPLER": "0"})

    def arguments(self) -> dict[str, Any]:
        return {
            "tensor_parallel_size": self.tensor_parallel,
            "max_num_seqs": self.batch_decisions,
            "gpu_memory_utilization": self.memory_fraction,
            "enforce_eager": self.eager,
            **self.kwargs,
        }

    def serve_command(self, folder: Path, host: str, port: int, api_key: str | None) -> Command:
        arguments = {"host": host, "port": port} | self.arguments()
        negated = [f"--no-{name.replace('_', '-')}" for name, value in arguments.items() if value is False]
        argv = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), *_flags(arguments), *negated]
        return argv, self.environment() | ({"VLLM_API_KEY": api_key} if api_key else {})


@dataclass
class SGLangConfig(StandaloneConfig):
    """The settings of `engine=sglang`."""

    name: str = "sglang"

    backend = "triga_reasoning.engines.sglang_backend:SGLang"
    variables: ClassVar[Mapping[str, str]] = {"SGLANG_HOST_IP": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if len(getattr(config.rollout, "stop", ())) > _MOST_SGLANG_STOPS:
            yield f"engine=sglang takes at most {_MOST_SGLANG_STOPS} strings in rollout.stop."

    def worker_variables(self, role: str) -> dict[str, str]:
        """Return NCCL's variables for trainers and engines.

        SGLang sets these in its own process, and NCCL needs both ends of a broadcast to agree on them.
        """
        return {"NCCL_CUMEM_ENABLE": "0", "NCCL_NVLS_ENABLE": "0"} if role in ("trainer", "engine") else {}

    def arguments(self) -> dict[str, Any]:
        return {
            "tp_size": self.tensor_parallel,
            "max_running_requests": self.batch_decisions,
            "mem_fraction_static": self.memory_fraction,
            "disable_prefill_cuda_graph": self.eager,
            "disable_decode_cuda_graph": self.eager,
            **self.kwargs,
        }

    def serve_command(self, folder: Path, host: str, port: int, api_key: str | None) -> Command:
        arguments = {"model_path": folder, "host": host, "port": port} | self.arguments()
        argv = [sys.executable, "-c", _SGLANG_SERVER, *_flags(arguments)]
        return argv, self.environment() | ({"TRIGA_API_KEY": api_key} if api_key else {})


_SGLANG_SERVER = """
import os, runpy, sys
if key := os.environ.get("TRIGA_API_KEY"):
    sys.argv.append(f"--api-key={key}")
runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
"""
"""SGLang takes its key only as an argument. This adds it after the process has started, where `ps` does not look."""


def _flags(arguments: Mapping[str, Any]) -> Iterator[str]:
    """Turn keywords into a command line's flags. Those that are false or unset are left out."""
    for name, value in arguments.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            yield flag
        elif isinstance(value, list):
            yield from (flag, *map(str, value))
        elif value is not None and value is not False:
            yield f"{flag}={json.dumps(value) if isinstance(value, dict) else value}"
