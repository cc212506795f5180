"""NVIDIA's GR00T N1.7."""

from triga_embodied.vla.groot.config import GrootConfig

FAMILIES = (GrootConfig,)
