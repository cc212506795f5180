"""Each simulator's settings and evaluation protocols, and how it is started."""

from triga_embodied.simulators.behavior import BehaviorConfig
from triga_embodied.simulators.demonstrations import DemonstrationsConfig
from triga_embodied.simulators.gymnasium import GymnasiumConfig
from triga_embodied.simulators.libero import LiberoConfig
from triga_embodied.simulators.maniskill import ManiSkillConfig
from triga_embodied.simulators.metaworld import MetaWorldConfig
from triga_embodied.simulators.remote import RemoteConfig

SIMULATORS = (
    ManiSkillConfig,
    LiberoConfig,
    MetaWorldConfig,
    BehaviorConfig,
    GymnasiumConfig,
    DemonstrationsConfig,
    RemoteConfig,
)
