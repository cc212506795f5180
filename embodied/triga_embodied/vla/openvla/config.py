"""The settings of OpenVLA and OpenVLA-OFT."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar

from triga.config import Config
from triga.config.schema import OptionalCount, one_of, within
from triga_embodied.vla.config import VLAConfig


@dataclass
class PrismaticConfig(VLAConfig):
    """The settings that OpenVLA and OFT share."""

    top_k: OptionalCount = None
    """The number of likeliest action tokens among which each is drawn, in training too. Unset, all 256 can be."""

    outline = "triga_embodied.vla.openvla.sizes:outline"
    signature_modules = ("vision_backbone",)
    sampling_keys = ("top_k",)


@dataclass
class OpenVLAConfig(PrismaticConfig):
    """The settings of `policy=openvla`."""

    name: str = "openvla"

    network = "triga_embodied.vla.openvla.model:OpenVLA"

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if getattr(config.env, "chunk", 1) > 1:
            yield "policy=openvla predicts one action at a time. Set env.chunk=1."


@dataclass
class OFTConfig(PrismaticConfig):
    """The settings of `policy=openvla_oft`."""

    name: str = "openvla_oft"
    horizon: OptionalCount = None
    """The number of actions that one pass predicts, of which the first `env.chunk` run. Unset, it equals
    `env.chunk`."""
    head: Annotated[str, one_of("discrete", "l1")] = "discrete"
    """OFT's action head: `discrete` picks among action tokens, and `l1` is the regression head."""
    proprio: bool = False
    """Whether the network gets a token for the robot's state."""
    stop_token: bool = True
    """Whether the sequence ends with a stop token, as OFT's authors have it. RLinf's LIBERO and ManiSkill recipes leave
    it out."""
    log_std: Annotated[float, within(-10, 3)] = -2.5
    """The logarithm of the standard deviation, in normalised units, that RL starts with for its Gaussian around the L1
    head."""

    network = "triga_embodied.vla.openvla.oft:OFT"
    exported_keys: ClassVar[tuple[str, ...]] = (*VLAConfig.exported_keys, "horizon", "head", "proprio", "stop_token")

    @property
    def uses_state(self) -> bool:
        return self.proprio

    def unused_keys(self, config: Config) -> Iterator[tuple[str, str]]:
        yield from super().unused_keys(config)
        if self.head != "l1" and not self._is_export():
            yield "policy.log_std", f"policy.head={self.head}"
        if self.head == "l1":
            yield "policy.top_k", "policy.head=l1"
