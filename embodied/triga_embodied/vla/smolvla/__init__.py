"""LeRobot's SmolVLA."""

from triga_embodied.vla.smolvla.config import SmolVLAConfig

FAMILIES = (SmolVLAConfig,)
