"""π0 and π0.5."""

from triga_embodied.vla.pi0.config import Pi0Config, Pi05Config

FAMILIES = (Pi0Config, Pi05Config)
