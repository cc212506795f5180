"""The settings that every run has. Nothing here imports torch."""

from triga.config.components import (
    Address,
    Allotment,
    EngineConfig,
    EnvConfig,
    EvalProtocol,
    ExportOptions,
    Footprint,
    HFEngineConfig,
    PolicyConfig,
    Share,
    TorchTrainerConfig,
    TrainerConfig,
)
from triga.config.sections import PLACEMENTS, ROLES, OptimConfig, PlacementConfig, RolloutConfig, RunConfig
from triga.config.whole import Config

__all__ = [
    "PLACEMENTS",
    "ROLES",
    "Address",
    "Allotment",
    "Config",
    "EngineConfig",
    "EnvConfig",
    "EvalProtocol",
    "ExportOptions",
    "Footprint",
    "HFEngineConfig",
    "OptimConfig",
    "PlacementConfig",
    "PolicyConfig",
    "RolloutConfig",
    "RunConfig",
    "Share",
    "TorchTrainerConfig",
    "TrainerConfig",
]
