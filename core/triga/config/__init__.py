"""Settings, recipes and overrides. Nothing here imports torch, or anything that it configures."""

from triga.config.base import (
    DEFAULT_MICROBATCH_TOKENS,
    Config,
    EngineConfig,
    EnvConfig,
    EvalProtocol,
    HFEngineConfig,
    PolicyConfig,
    TorchTrainerConfig,
    TrainerConfig,
)
from triga.config.sections import ALL_ROLES, PLACEMENTS, ROLES, OptimConfig, PlacementConfig, RolloutConfig, RunConfig

__all__ = [
    "ALL_ROLES",
    "DEFAULT_MICROBATCH_TOKENS",
    "PLACEMENTS",
    "ROLES",
    "Config",
    "EngineConfig",
    "EnvConfig",
    "EvalProtocol",
    "HFEngineConfig",
    "OptimConfig",
    "PlacementConfig",
    "PolicyConfig",
    "RolloutConfig",
    "RunConfig",
    "TorchTrainerConfig",
    "TrainerConfig",
]
