"""The settings of π0 and π0.5."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from triga.config.schema import one_of
from triga_embodied.vla.config import Normalize, Resize
from triga_embodied.vla.flow.config import FlowConfig

ValueFrom = Annotated[str, one_of("expert", "prefix", "padded_prefix")]


@dataclass
class Pi0Config(FlowConfig):
    """The settings of `policy=pi0`."""

    name: str = "pi0"
    resize: Resize = "pad"
    value_from: ValueFrom = "expert"
    """What the critic reads: the action expert's states, or the mean of the image and text prefix. `padded_prefix` also
    averages over the padding, as a value head that RLinf trained for π0.5 expects."""

    network = "triga_embodied.vla.pi0.model:Pi0"
    outline = "triga_embodied.vla.pi0.sizes:outline"
    exported_keys: ClassVar[tuple[str, ...]] = (*FlowConfig.exported_keys, "value_from")
    eps: ClassVar[float] = 1e-6
    signature_modules = ("state_proj",)


@dataclass
class Pi05Config(Pi0Config):
    """The settings of `policy=pi05`."""

    name: str = "pi05"
    normalize: Normalize = "quantiles"
    value_from: ValueFrom = "prefix"
    state_in_prompt: bool = True
    """Whether the robot's state is written into the prompt. Without that, the network does not see the state."""

    exported_keys: ClassVar[tuple[str, ...]] = (*Pi0Config.exported_keys, "state_in_prompt")
    signature_modules = ("time_mlp_in",)
    max_prompt_tokens: ClassVar[int] = 200

    @property
    def uses_state(self) -> bool:
        return self.state_in_prompt
