"""What the decoders and the compiled head ask of `CausalLM`, which in turn uses them."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from triga.compilation.compiler import Compiler
from triga_reasoning.model.packing import Ids
from triga_reasoning.model.sampling import StopStrings


class LanguageModel(Protocol):
    """What the decoders and the output head ask of `CausalLM`."""

    model: Any
    """The transformers model that the policy wraps."""
    compiler: Compiler
    stop_strings: StopStrings

    @property
    def value_head(self) -> nn.Linear | None: ...

    def get_buffer(self, target: str) -> Tensor: ...

    def predict(self, prompts: Sequence[Ids], completions: Sequence[Ids]) -> tuple[Tensor, Tensor | None, Tensor]: ...

    def run(self, cells: Tensor, ids: Tensor, use_cache: bool = False, **options: Any) -> tuple[Tensor, Any, Any]: ...

    def run_layers(self, ids: Tensor, positions: Tensor, masks: Sequence[Any]) -> Tensor: ...

    def vision_inputs(self, ids: Tensor, mask: Tensor, packed_images: Sequence[Tensor]) -> dict[str, Any]: ...
