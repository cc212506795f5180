"""OpenVLA and OpenVLA-OFT."""

from triga_embodied.vla.openvla.config import OFTConfig, OpenVLAConfig

FAMILIES = (OpenVLAConfig, OFTConfig)
