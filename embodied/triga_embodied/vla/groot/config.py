"""GR00T's settings."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from triga.config import Config
from triga.config.schema import Count
from triga_embodied.vla.config import Normalize, Resize
from triga_embodied.vla.flow.config import FlowConfig
from triga_embodied.vla.groot.files import GrootFiles


@dataclass
class GrootConfig(FlowConfig):
    """The settings of `policy=groot`."""

    name: str = "groot"
    resize: Resize = "lerobot"
    normalize: Normalize = "quantiles"
    horizon: Count = 16
    denoise_steps: Count = 4
    embodiment: str | None = None
    """GR00T's tag for the robot, such as `libero_sim`, which chooses its encoders, cameras and statistics. Fine-tuning
    for a robot of your own takes `new_embodiment`. Unset, the checkpoint must have statistics for only one."""

    network = "triga_embodied.vla.groot.model:Groot"
    outline = "triga_embodied.vla.groot.sizes:outline"
    exported_keys: ClassVar[tuple[str, ...]] = (*FlowConfig.exported_keys, "embodiment")
    identity: ClassVar[tuple[str, ...]] = (*FlowConfig.identity, "embodiment")
    signature_modules = ("action_head.state_encoder",)
    clips: ClassVar[bool] = True

    def read_files(self, folder: Path) -> GrootFiles:
        return GrootFiles.read(folder, self.embodiment)

    def validate(self, config: Config) -> Iterator[str]:
        yield from super().validate(config)
        if self.resize != "lerobot":
            yield f"policy=groot resizes its frames as its checkpoint says. Leave out policy.resize={self.resize}."
        if self.normalize == "std":
            yield "policy=groot clips its actions to the range of its statistics. Set policy.normalize=quantiles."
