"""SmolVLA's settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar

from triga.config import Config
from triga.config.schema import Count, Positive, within
from triga_embodied.vla.config import Resize
from triga_embodied.vla.flow.config import FlowConfig


@dataclass
class SmolVLAConfig(FlowConfig):
    """The settings of `policy=smolvla`."""

    name: str = "smolvla"
    resize: Resize = "lerobot"
    vlm_layers: Count = 16
    """The number of layers that are kept when `policy.path` is a plain SmolVLM2. The new action expert has as many."""
    expert_width: Positive = 0.75
    """The width of the new action expert when `policy.path` is a plain SmolVLM2, as a share of the language model's."""
    image_size: Annotated[int | None, within(8, 4096)] = None
    """The side to which frames are resized when `policy.path` is a plain SmolVLM2. Unset, it is its vision tower's
    own, which is 512."""

    network = "triga_embodied.vla.smolvla.model:SmolVLA"
    outline = "triga_embodied.vla.smolvla.sizes:outline"
    identity: ClassVar[tuple[str, ...]] = (*FlowConfig.identity, "vlm_layers", "expert_width", "image_size")
    signature_modules = ("vlm_with_expert", "model.connector")

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if self.resize != "lerobot":
            yield f"policy=smolvla resizes its frames as LeRobot does. Leave out policy.resize={self.resize}."
