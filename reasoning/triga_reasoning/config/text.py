"""The settings of language models, their problems and their rewards."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar

from omegaconf import MISSING

from triga import UserError, pretrained
from triga.config import Config, EnvConfig, PolicyConfig, RolloutConfig, user_functions
from triga.config.algorithm import Family
from triga.config.schema import Count, Natural, OptionalCount, Positive, above, within
from triga.config.sections import EvalConfig
from triga.truncation import Truncation
from triga_reasoning.config.reward import GRADER, RewardConfig
from triga_reasoning.data import DataConfig

LOGITS = 2**26
"""The most logits that scoring holds at once."""


@dataclass
class TextRolloutConfig(RolloutConfig):
    """The `rollout` section of a language model's run."""

    group_size: Count = 8
    """The number of completions that are sampled for each prompt."""
    max_new_tokens: Count = 1024
    """The most tokens that the model may write in each turn."""
    turns: Count = 1
    """The most turns that the model gets in an episode. Each but the last may call `tools`."""
    stop: list[str] = field(default_factory=list)
    """Strings that end a completion, as a stop token does. The completion keeps the token that completed one. In
    them, `\\n` stands for a new line."""
    tool_timeout_s: Positive = 60.0
    """The seconds after which the model reads an error in place of a tool's reply."""
    tool_concurrency: Count = 1024
    """The most calls of `tools` that an env worker has under way."""
    tool_reply_chars: Count = 2000
    """A tool's reply is cut to this many characters."""

    @property
    def stop_strings(self) -> list[str]:
        return [string.replace("\\n", "\n") for string in self.stop]


@dataclass
class TextEvalConfig(EvalConfig):
    """The `eval` section of a language model's run."""

    top_p: Annotated[float, within(1e-6, 1)] = 1.0
    """An evaluation samples from the fewest of the likeliest tokens that hold this share of the probability."""
    top_k: OptionalCount = None
    """An evaluation samples from only this many of the likeliest tokens. Unset, it samples from all."""


@dataclass
class TextConfig(Config):
    """All the settings of a language model's run."""

    rollout: TextRolloutConfig = field(default_factory=TextRolloutConfig)
    eval: TextEvalConfig = field(default_factory=TextEvalConfig)
    data: DataConfig = field(default_factory=DataConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    tools: list[str] = field(default_factory=list)
    """The functions that the model may call, each as `FILE.py:NAME`, or a YAML file of verl's tools."""

    @property
    def reward_parts(self) -> list[str]:
        """What is summed to a completion's reward."""
        return self.reward.listed or ([GRADER] if isinstance(self.env, ProblemsConfig) else [])

    @property
    def reward_model(self) -> PolicyConfig | None:
        reward = self.reward
        if not reward.model:
            return None
        if not reward.judge:
            return RewardModelConfig(path=reward.model, compile=False)
        return RewardModelConfig(path=reward.model, compile=self.policy.compile, judge_tokens=reward.judge_tokens)

    @property
    def max_completion_tokens(self) -> int:
        """The most tokens that the model can write in an episode, over all its turns."""
        return self.rollout.max_new_tokens * self.rollout.turns

    @property
    def max_episode_tokens(self) -> int:
        """The most tokens that an episode's prompts and completions can have together, over all its turns."""
        return (self.data.max_prompt_tokens + self.rollout.max_new_tokens) * self.rollout.turns

    @property
    def eval_truncation(self) -> Truncation | None:
        truncation = Truncation(self.eval.top_p, self.eval.top_k)
        return truncation if self.eval_temperature and truncation != Truncation() else None

    def validate(self) -> Iterator[str]:
        yield from super().validate()
        if "" in self.rollout.stop:
            yield "rollout.stop holds an empty string, which would end every completion at once."
        for tool in self.tools:
            if not is_verl_tool_config(tool):
                yield from user_functions.validate("tools", tool)
            elif not Path(tool).expanduser().is_file():
                yield f"tools={tool}: there is no such file."

    def validate_evaluation(self) -> Iterator[str]:
        yield from super().validate_evaluation()
        if not self.eval_temperature and (self.eval.top_p < 1 or self.eval.top_k):
            yield "eval.top_p and eval.top_k have no effect at temperature 0. Set eval.temperature; 0.6 is usual."

    def paths(self) -> dict[str, str | None]:
        return super().paths() | {
            "policy.tokenizer": getattr(self.policy, "tokenizer", None),
            **self.data.paths(),
            **{f"reward.function[{at}]": part.rpartition(":")[0] for at, part in enumerate(self.reward.listed)},
            "reward.model": self.reward.model,
            **{f"tools[{at}]": tool.rpartition(":")[0] or tool for at, tool in enumerate(self.tools)},
        }

    def identity_keys(self) -> set[str]:
        """A weighted mixture may gain and lose data sets."""
        return super().identity_keys() | (set() if self.data.weights else {"data.train"})

    def check_changes(self, keys: Collection[str]) -> None:
        if "data.train" in keys and self.data.eval is None and self.run.eval_every:
            raise UserError(
                "another data.train would bring other held-out problems, whose scores would be compared with the "
                "earlier ones. Set data.eval to the sets that have been evaluated on, or to [] if there were none."
            )

    def task_keys(self) -> set[str]:
        return super().task_keys() | {"data.train", "data.eval"}

    def smoke_limits(self) -> dict[str, int]:
        return super().smoke_limits() | {"rollout.max_new_tokens": 16, "env.num_envs": 8, "reward.overlong_tokens": 8}


def is_verl_tool_config(setting: str) -> bool:
    return setting.endswith((".yaml", ".yml"))


@dataclass
class ProblemsConfig(EnvConfig):
    """The settings of `env=problems`."""

    name: str = "problems"

    builder = "triga_reasoning.builders:ProblemsBuilder"
    cuts_off = True
    advice: ClassVar[Mapping[str, str]] = {
        "no answer": "By default it looks for \\boxed{} or a #### line. Ask for one in data.instruction, or say where "
        "the answer lies: reward.answer=whole, last_line, tags or a regular expression",
        "no reward": "Check reward.function and reward.answer against a transcript under episodes/",
    }

    def validate(self, config: Config) -> Iterator[str]:
        if not isinstance(config, TextConfig) or not isinstance(config.policy, CausalLMConfig):
            yield "env=problems needs policy=causal_lm, in a recipe that builds on `text`."
            return
        if not config.data.train:
            yield "data.train names no source."
        yield from config.data.validate()
        yield from config.reward.validate()
        if config.reward.overlong_tokens > (most := config.max_completion_tokens):
            yield f"reward.overlong_tokens={config.reward.overlong_tokens} is more than the {most} that may be written."
        if config.data.prefill and not config.data.chat:
            yield "data.prefill=true continues a message in the chat template. Set data.chat=true."
        if bool(config.tools) != (config.rollout.turns > 1):
            yield "tools need rollout.turns of 2 or more, and further turns need tools."


@dataclass
class OwnEnvConfig(EnvConfig):
    """The base of the settings of the environments that a user writes."""

    id: str = MISSING
    kwargs: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments with which `env.id` is called, once for each episode."""

    identity: ClassVar[tuple[str, ...]] = ("name", "id")
    optional_keys = ("data.train",)
    cuts_off = True
    advice: ClassVar[Mapping[str, str]] = {"no reward": "Read a transcript under episodes/, and check rollout.turns"}

    def paths(self) -> dict[str, str | None]:
        return {"env.id": self.id.rpartition(":")[0]}

    def validate(self, config: Config) -> Iterator[str]:
        env = f"env={self.name}"
        if not isinstance(config, TextConfig) or not isinstance(config.policy, CausalLMConfig):
            yield f"{env} needs policy=causal_lm, in a recipe that builds on `text`, such as text_grpo."
            return
        yield from user_functions.validate("env.id", self.id)
        yield from config.data.validate()
        yield from config.reward.validate()
        if "data.instruction" in config.given and config.data.instruction not in ("", DataConfig.instruction):
            yield f"data.instruction has no effect under {env}, where env.id writes every message. Leave it out."
        if config.data.eval and not config.data.train:
            yield f"under {env}, data.eval needs data.train. With neither, a task is only a seed."
        if GRADER in config.reward.listed:
            yield f"under {env}, no row has an answer for the grader. Take it out of reward.function."
        if config.reward.weights and not config.reward.listed:
            yield "reward.weights needs reward.function."
        if config.tools and config.rollout.turns < 2:
            yield "tools need rollout.turns of 2 or more."


@dataclass
class TextEnvConfig(OwnEnvConfig):
    """The settings of `env=text`."""

    name: str = "text"
    id: str = MISSING
    """Your `TextEnv`, as `FILE.py:NAME`. See examples/reasoning/word_game.py."""

    builder = "triga_reasoning.builders:TextEnvBuilder"


@dataclass
class AgentConfig(OwnEnvConfig):
    """The settings of `env=agent`."""

    name: str = "agent"
    id: str = MISSING
    """Your harness, as `FILE.py:NAME`. `NAME(task, endpoint)` runs one episode, and returns its reward."""
    timeout_s: Positive = 600.0
    """The seconds that a harness may take before its next call, or its end. After that, its episode has failed."""

    builder = "triga_reasoning.builders:AgentBuilder"

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if isinstance(config, TextConfig) and (config.tools or not config.data.chat or config.rollout.horizon):
            yield "under env=agent, a harness chats, and runs its tools. Unset tools, data.chat and rollout.horizon."


@dataclass
class CausalLMConfig(PolicyConfig):
    """The settings of `policy=causal_lm`."""

    name: str = "causal_lm"
    path: str = MISSING
    """The model to start from: a folder, a name on the Hugging Face hub, or `modelscope:OWNER/NAME`."""
    tokenizer: str | None = None
    """The tokenizer, as a folder or a hub name. Unset, it is the model's own."""
    lora_rank: Natural = 0
    """The rank of the LoRA adapter on every linear layer but the output. At 0 there are no adapters, and the whole
    model trains."""
    lora_alpha: Annotated[float | None, above(0)] = None
    """LoRA's alpha, which scales the adapters by alpha over the rank. Unset, it equals the rank."""
    trust_remote_code: bool = False
    """Whether the checkpoint's own code may run, for a model or a tokenizer that transformers lacks."""
    thinking: bool | None = None
    """The value of the chat template's `enable_thinking`, as in Qwen3. Unset, the template's default holds."""
    vision_tower: bool = True
    """Whether Qwen3.5 is loaded with its vision tower. Without it, the model is smaller, and takes no images."""
    image_options: dict[str, Any] = field(default_factory=dict)
    """Options for a vision-language model's image processor, such as `max_pixels` or `do_image_splitting`."""

    builder = "triga_reasoning.builders:CausalLMBuilder"
    identity: ClassVar[tuple[str, ...]] = ("name", "path", "lora_rank", "lora_alpha")
    trained_by: ClassVar[tuple[Family, ...]] = ("policy gradient", "imitation", "distillation")

    def as_teacher(self, path: str) -> CausalLMConfig:
        return replace(self, path=path, tokenizer=None, lora_rank=0, trust_remote_code=False)

    def unused_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        if not self.lora_rank:
            yield "policy.lora_alpha", "policy.lora_rank=0"

    def validate(self, config: Config) -> Iterator[str]:
        yield from pretrained.validate_path("policy.path", self.path)
        if self.tokenizer:
            yield from pretrained.validate_path("policy.tokenizer", self.tokenizer)
        if not isinstance(config.env, ProblemsConfig | OwnEnvConfig):
            yield "policy=causal_lm needs env=problems, env=text or env=agent."


@dataclass
class RewardModelConfig(CausalLMConfig):
    """`reward.model`, as the policy of the worker that runs it."""

    judge_tokens: int = 0
    """The most tokens that it writes. A sequence classifier writes none."""

    builder = "triga_reasoning.builders:RewardModelBuilder"
