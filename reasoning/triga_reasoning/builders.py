"""Building a language model's environment, policy, engines and Megatron trainer."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from triga.builders import (
    Address,
    EngineBuilder,
    EnvBuilder,
    EnvResources,
    ExportOptions,
    Footprint,
    PolicyBuilder,
    RankMemory,
    TrainerBuilder,
)
from triga.config import PolicyConfig
from triga_envs import UserError
from triga_reasoning import footprint
from triga_reasoning.config.engines import StandaloneConfig
from triga_reasoning.config.megatron import MegatronConfig
from triga_reasoning.config.text import (
    AgentConfig,
    CausalLMConfig,
    ProblemsConfig,
    RewardModelConfig,
    TextConfig,
    TextEnvConfig,
)

if TYPE_CHECKING:
    from torch import Tensor

    from triga.device import Compute
    from triga.policy import Policy
    from triga.ragged import Columns
    from triga.rollout.engine import Engine
    from triga.stored_inputs import Workload
    from triga.training.protocol import Trainer
    from triga_envs import Env, Spec


class ProblemsBuilder(EnvBuilder[ProblemsConfig]):
    """The builder of `env=problems`."""

    config: TextConfig

    async def start(self, resources: EnvResources) -> Env:
        from triga_reasoning.env.problems import Problems

        return Problems(self.config, resources.slots, evaluation_only=resources.evaluation_only)


class TextEnvBuilder(EnvBuilder[TextEnvConfig]):
    """The builder of `env=text`."""

    config: TextConfig

    async def start(self, resources: EnvResources) -> Env:
        from triga_reasoning.env.own import OwnEnv

        return OwnEnv(self.settings, self.config, resources.slots, evaluation_only=resources.evaluation_only)


class AgentBuilder(EnvBuilder[AgentConfig]):
    """The builder of `env=agent`."""

    config: TextConfig

    async def start(self, resources: EnvResources) -> Env:
        from triga_reasoning.agent.env import AgentEnv

        return AgentEnv(self.settings, self.config, resources.slots, evaluation_only=resources.evaluation_only)


class RewardModelBuilder(PolicyBuilder[RewardModelConfig]):
    """The builder of `reward.model`."""

    config: TextConfig

    def footprint(self) -> Footprint | None:
        return footprint.estimate(self.settings, self.config)

    def build(self, spec: Spec, compute: Compute) -> Policy:
        from triga_reasoning.model.causal_lm import CausalLM
        from triga_reasoning.model.classifier import SequenceClassifier

        if self.settings.judge_tokens:
            return CausalLM(self.settings, self.settings.judge_tokens, compute.dtype, critic=False)
        return SequenceClassifier(self.settings.path, compute.dtype)


class CausalLMBuilder(PolicyBuilder[CausalLMConfig]):
    """The builder of `policy=causal_lm`."""

    config: TextConfig

    @staticmethod
    def workload(inputs: Columns) -> Workload:
        from triga.training import split
        from triga_reasoning.model import turns

        costs = turns.tokens(inputs)
        return split.workload(len(costs), costs, turns.shared_prompts(inputs), turns.continues(inputs))

    def check_teacher(self, teacher: PolicyConfig) -> None:
        from triga_reasoning.model.tokens import Vocabulary

        if not isinstance(teacher, CausalLMConfig):
            raise UserError(f"a language model cannot learn from policy={teacher.name}.")
        ours, theirs = Vocabulary.load(self.settings), Vocabulary.load(teacher)
        if difference := ours.difference_from(theirs):
            raise UserError(f"{teacher.path} must share the student's tokenizer, but {difference}.")
        needed = min(self.config.max_episode_tokens, ours.context or self.config.max_episode_tokens)
        if theirs.context and theirs.context < needed:
            raise UserError(
                f"{teacher.path} takes {theirs.context:,} tokens, and an episode may have {needed:,}. Lower "
                "data.max_prompt_tokens or rollout.max_new_tokens."
            )

    def footprint(self) -> Footprint | None:
        return footprint.estimate(self.settings, self.config)

    def build(self, spec: Spec, compute: Compute) -> Policy:
        from triga_reasoning.model.causal_lm import CausalLM

        return CausalLM(
            self.settings,
            self.config.rollout.max_new_tokens,
            compute.dtype,
            critic=self.config.algorithm.critic,
            meta_init=compute.device.type == "meta",
            stop=self.config.rollout.stop_strings,
        )

    def export(self, spec: Spec, trained: Mapping[str, Tensor], folder: Path, options: ExportOptions) -> dict[str, Any]:
        from triga_reasoning.model.export import write

        write(self.settings, self.config, trained, folder, options)
        return {"name": self.settings.name, "path": "."}

    def open_export(self, folder: Path, typed: Collection[str]) -> None:
        if (folder / "adapter_config.json").exists():
            raise UserError(f"{folder} is only an adapter. Export the run without --adapter to serve it.")
        self.settings.path = str(folder)

    def serve(self, address: Address, load: Callable[[], Any]) -> None:
        engine, precision = self.config.engine, self.config.trainer.precision
        if isinstance(self.config, TextConfig):  # An export's config is a plain `Config`.
            raise UserError("a language model is served from an export. Make one with `triga export RUN --to DIR`.")
        if isinstance(engine, StandaloneConfig):
            engine.require()
            engine.kwargs |= {"trust_remote_code": True} if self.settings.trust_remote_code else {}
            argv, variables = engine.serve_command(
                Path(self.settings.path), address.host, address.port, address.api_key
            )
            os.execve(argv[0], argv, os.environ | variables)
        from triga_reasoning.chat.server import serve

        serve(self.settings, precision, address)

    def for_inference(self, load: Callable[[], Any], export: Callable[[], Path]) -> Any:
        from triga_reasoning.chat.model import ChatModel

        exported = replace(self.settings, path=str(export()), tokenizer=None, lora_rank=0)
        return ChatModel(exported, self.config.trainer.precision)


class StandaloneEngineBuilder(EngineBuilder[StandaloneConfig]):
    """The builder of `engine=vllm` and `engine=sglang`."""

    @asynccontextmanager
    async def start(self, compute: Compute, *, sleeps: bool) -> AsyncIterator[Engine]:
        """Start vLLM or SGLang. An engine that `sleeps` allocates its memory so that it can give it back."""
        self.settings.require()
        compute.allow_ipc()  # New weights go on from here to the engine's own processes.
        os.environ.update(self.settings.environment())  # The engine reads these as it is imported.
        from triga_reasoning.engines.batching import BatchingEngine
        from triga_reasoning.engines.model import Model

        model = Model(self.config, compute)
        backend_type = resolve_name(self.settings.backend)
        async with backend_type(self.settings, model, sleeps=sleeps and compute.device.type == "cuda") as backend:
            yield BatchingEngine(model, backend)


class MegatronBuilder(TrainerBuilder[MegatronConfig]):
    """The builder of `trainer=megatron`."""

    def build(self, policy: Policy, compute: Compute) -> Trainer:
        from triga_reasoning.megatron.trainer import MegatronTrainer

        return MegatronTrainer(self.config, policy, compute)

    def rank_memory(self, size: Footprint, ranks: int, bytes_per_element: int) -> RankMemory:
        settings = self.settings
        dense = (size.trainable - size.experts) / settings.tensor_parallel
        parameters = (dense + size.experts / settings.expert_parallel) / settings.pipeline_parallel
        models = 2 if self.config.algorithm.keeps_reference else 1
        master_weights = 4 * size.trainable / ranks if bytes_per_element < 4 else 0
        held = bytes_per_element * parameters * models + master_weights
        adam_moments = 8 * size.trainable / ranks
        # The first stage holds a micro-batch for every stage, so pipelining saves no activations.
        tokens = max(settings.planned_tokens, size.tokens) / (settings.tensor_parallel * settings.context_parallel)
        update = 4 * parameters + bytes_per_element * size.activations_per_token * tokens
        if settings.offload_optimizer:
            return RankMemory(device=held, device_update=update, host=adam_moments, host_update=0)
        return RankMemory(device=held + adam_moments, device_update=update, host=0, host_update=0)
