"""The settings of language models, their problems and their rewards."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from omegaconf import MISSING

from triga import UserError, functions, pretrained, recipes
from triga.config import Address, Allotment, Config, EnvConfig, ExportOptions, Footprint, PolicyConfig, RolloutConfig
from triga.schema import Count, Natural, above
from triga_reasoning.data import DataConfig
from triga_reasoning.engines.config import SGLangConfig, StandaloneConfig, VLLMConfig
from triga_reasoning.megatron.config import MegatronConfig
from triga_reasoning.rewards import RewardConfig

if TYPE_CHECKING:
    from torch import Tensor

    from triga.device import Compute
    from triga.policy import Policy
    from triga_envs import Env, Spec

LOGITS = 2**26
"""The most logits that scoring holds at once."""


@dataclass
class TextRolloutConfig(RolloutConfig):
    group_size: Count = 8
    max_new_tokens: Count = 1024
    """In each turn."""
    turns: Count = 1
    """The most that the model gets. Each but the last may call `tools`."""


@dataclass
class TextConfig(Config):
    rollout: TextRolloutConfig = field(default_factory=TextRolloutConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    tools: list[str] = field(default_factory=list)
    """Functions that the model may call, each as FILE.py:NAME."""

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {
            "policy.tokenizer": getattr(self.policy, "tokenizer", None),
            **self.data.paths(),
            **{f"reward.function[{at}]": part.rpartition(":")[0] for at, part in enumerate(self.reward.parts)},
            **{f"tools[{at}]": tool.rpartition(":")[0] for at, tool in enumerate(self.tools)},
        }

    def smoke_limits(self) -> dict[str, int]:
        return super().smoke_limits() | {"rollout.max_new_tokens": 16, "env.num_envs": 8}


@dataclass
class ProblemsConfig(EnvConfig):
    name: str = "problems"

    def conflicts(self, config: Config) -> Iterator[str]:
        if not isinstance(config, TextConfig) or not isinstance(config.policy, CausalLMConfig):
            yield "env=problems needs policy=causal_lm, in a recipe that builds on `text`."
            return
        yield from config.data.faults()
        yield from config.reward.faults()
        if bool(config.tools) != (config.rollout.turns > 1):
            yield "tools need rollout.turns of 2 or more, and further turns need tools."
        for tool in config.tools:
            yield from functions.faults("tools", tool)

    async def start(self, config: Config, allotment: Allotment) -> Env:
        from triga_reasoning.problems import Problems

        assert isinstance(config, TextConfig)
        return Problems(config, allotment.slots)


@dataclass
class CausalLMConfig(PolicyConfig):
    name: str = "causal_lm"
    path: str = MISSING
    """A folder, a name on the Hugging Face hub, or `modelscope:OWNER/NAME`."""
    tokenizer: str | None = None
    """Unset, the model's own."""
    lora_rank: Natural = 0
    """0 trains everything. Otherwise every linear layer but the output gets an adapter."""
    lora_alpha: Annotated[float | None, above(0)] = None
    """Unset, the rank."""
    trust_remote_code: bool = False
    """Run the checkpoint's own code, for a model or a tokenizer that transformers lacks."""
    thinking: bool | None = None
    """The chat template's `enable_thinking`, as in Qwen3. Unset, its default."""
    image_options: dict[str, Any] = field(default_factory=dict)
    """For a vision-language model's image processor, such as `max_pixels` or `do_image_splitting`."""

    def idle(self, config: Config) -> Iterator[tuple[str, str]]:
        if not self.lora_rank:
            yield "policy.lora_alpha", "policy.lora_rank=0"

    def conflicts(self, config: Config) -> Iterator[str]:
        yield from pretrained.path_faults("policy.path", self.path)
        if self.tokenizer:
            yield from pretrained.path_faults("policy.tokenizer", self.tokenizer)
        if not isinstance(config.env, ProblemsConfig):
            yield "policy=causal_lm needs env=problems."

    def footprint(self, config: Config) -> Footprint | None:
        from triga_reasoning.footprint import estimate

        assert isinstance(config, TextConfig)
        return estimate(self, config)

    def build(self, config: Config, spec: Spec, compute: Compute) -> Policy:
        from triga_reasoning.causal_lm import CausalLM

        assert isinstance(config, TextConfig)
        return CausalLM(
            self,
            config.rollout.max_new_tokens,
            compute.dtype,
            critic=config.algorithm.critic,
            hollow=compute.device.type == "meta",
        )

    def export(
        self, config: Config, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions
    ) -> dict[str, Any]:
        from triga_reasoning.export import write

        assert isinstance(config, TextConfig)
        write(self, config, trained, folder, options)
        return {"name": self.name, "path": "."}

    def reopen(self, folder: Path, typed: Collection[str]) -> None:
        if (folder / "adapter_config.json").exists():
            raise UserError(f"{folder} is only an adapter. Export the run without --adapter to serve it.")
        self.path = str(folder)

    def serve(self, config: Config, address: Address, load: Callable[[], Any]) -> None:
        if isinstance(config, TextConfig):
            raise UserError("a language model is served from an export. Make one with `triga export RUN --to DIR`.")
        if isinstance(config.engine, StandaloneConfig):
            config.engine.require()
            config.engine.kwargs |= {"trust_remote_code": True} if self.trust_remote_code else {}
            argv, variables = config.engine.serve_command(Path(self.path), address.host, address.port, address.api_key)
            os.execve(argv[0], argv, os.environ | variables)
        from triga_reasoning.server import serve

        serve(self, config.trainer.precision, address)


recipes.register_base("text", TextConfig)
recipes.register("env", ProblemsConfig)
recipes.register("policy", CausalLMConfig)
recipes.register("engine", VLLMConfig)
recipes.register("engine", SGLangConfig)
recipes.register("trainer", MegatronConfig)
