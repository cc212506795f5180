"""The settings of language models, their problems and their rewards."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

from omegaconf import MISSING

from triga import UserError, pretrained, recipes
from triga.config import Allotment, Config, EnvConfig, Footprint, PolicyConfig, RolloutConfig
from triga.schema import Count, Natural, above, one_of
from triga_reasoning import rewards
from triga_reasoning.data import DataConfig
from triga_reasoning.engines.config import SGLangConfig, VLLMConfig

if TYPE_CHECKING:
    from triga.device import Compute
    from triga.policy import Policy
    from triga_envs import Env, Spec


@dataclass
class RewardConfig:
    function: str | None = None
    """FILE.py:NAME, called with verl's keywords. Unset, the reward is 1 for a correct answer and 0 otherwise."""
    answer: Annotated[str, one_of("marked", "whole")] = "marked"
    """Where the grader finds the answer: in the last box or #### line, or as the whole completion."""


@dataclass
class TextRolloutConfig(RolloutConfig):
    group_size: Count = 8
    max_new_tokens: Count = 1024


@dataclass
class TextConfig(Config):
    rollout: TextRolloutConfig = field(default_factory=TextRolloutConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)

    def idle(self) -> Iterator[str]:
        yield from super().idle()
        if isinstance(self.policy, CausalLMConfig) and self.policy.lora_alpha and not self.policy.lora_rank:
            yield f"policy.lora_alpha={self.policy.lora_alpha} has no effect under policy.lora_rank=0."

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {
            "policy.tokenizer": getattr(self.policy, "tokenizer", None),
            **self.data.paths(),
            "reward.function": (self.reward.function or "").rpartition(":")[0],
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
        try:
            config.reward.function and rewards.locate(config.reward.function)
        except UserError as error:
            yield str(error)

    async def start(self, config: Config, allotment: Allotment) -> Env:
        from triga_reasoning.problems import Problems

        assert isinstance(config, TextConfig)
        return Problems(config, allotment.slots)


@dataclass
class CausalLMConfig(PolicyConfig):
    name: str = "causal_lm"
    path: str = MISSING
    """A hub name or a folder."""
    tokenizer: str | None = None
    """Unset, the model's own."""
    lora_rank: Natural = 0
    """0 trains everything. Otherwise every linear layer but the output gets an adapter."""
    lora_alpha: Annotated[float | None, above(0)] = None
    """Unset, the rank."""
    trust_remote_code: bool = False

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


recipes.register_base("text", TextConfig)
recipes.register("env", ProblemsConfig)
recipes.register("policy", CausalLMConfig)
recipes.register("engine", VLLMConfig)
recipes.register("engine", SGLangConfig)
