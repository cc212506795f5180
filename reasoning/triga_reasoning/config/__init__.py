"""The settings of language models, their problems and their back ends. Importing this registers them."""

from triga.config import recipes
from triga_reasoning.config.engines import SGLangConfig, VLLMConfig
from triga_reasoning.config.megatron import MegatronConfig
from triga_reasoning.config.text import AgentConfig, CausalLMConfig, ProblemsConfig, TextConfig, TextEnvConfig

recipes.register_base("text", TextConfig)
recipes.register("env", ProblemsConfig)
recipes.register("env", TextEnvConfig)
recipes.register("env", AgentConfig)
recipes.register("policy", CausalLMConfig)
recipes.register("engine", VLLMConfig)
recipes.register("engine", SGLangConfig)
recipes.register("trainer", MegatronConfig)
