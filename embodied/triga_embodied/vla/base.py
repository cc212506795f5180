"""What the families share: checking and loading a checkpoint, freezing, LoRA, and a decision's columns."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from triga import UserError
from triga.config import Config
from triga.device import Compute, replayed
from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns, Ragged
from triga.weights import check_fit
from triga_embodied.vla.checkpoint import SEPARATE, Checkpoint
from triga_embodied.vla.config import VLAConfig
from triga_embodied.vla.decoder import Layer
from triga_embodied.vla.linear import Linear, ValueHead
from triga_embodied.vla.robot import Robot
from triga_embodied.vla.vision import SiglipBlock, TimmBlock
from triga_envs import Spec

RL_HEADS = ("value_head", "noise_head", "log_std")
"""What RL adds to a network. They are trained whole, and the authors' loaders never see them."""
_replayed = cache(replayed)


class VLA(Policy):
    """A token is one dimension of one action. Modules have their published names.

    A subclass builds on `meta` what the checkpoint must hold, and on the CPU the heads that it may lack. Then it
    calls `load`.
    """

    rows_alone = 16
    narrowed: ClassVar[tuple[str, ...]]
    """The modules whose frozen matrices are held in the precision of the arithmetic."""
    layout: dict[str, Tensor]
    """The published network's tensors, on `meta`. It includes those that no action depends on, which are not held."""

    def __init__(self, settings: VLAConfig, config: Config, spec: Spec, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.settings, self.checkpoint = settings, checkpoint
        self.horizon = settings.predicts or spec.chunk
        if self.horizon < spec.chunk:
            raise UserError(f"env.chunk={spec.chunk} is more than the {self.horizon} actions that the policy predicts.")
        self.robot = Robot(settings, spec, checkpoint.folder, config.env)
        self.max_tokens, self.reads = spec.chunk * self.robot.action_dims, self.robot.reads
        self.value_head: ValueHead | None = None

    @abstractmethod
    def observe(self, obs: Columns) -> Columns:
        """What the network reads: `frames`, the `prompt`'s ids, and any `state`."""

    @abstractmethod
    def decide(self, inputs: Columns, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        """Normalised actions; the further inputs that score them; and their tokens, as `rate` gives them."""

    @abstractmethod
    def label(self, targets: Tensor) -> Columns:
        """The further inputs that score demonstrated actions."""

    @abstractmethod
    def rate(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        """As `score`, in columns that broadcast to [decisions, horizon, dimensions]. A `key` marks demonstrations."""

    @abstractmethod
    def write_files(self, folder: Path) -> None:
        """All that the authors' loader reads, but for the weights."""

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        inputs = self.observe(obs)
        actions, chosen, tokens = self.decide(inputs, keys, temperature)
        chunks = self.robot.commands(actions, obs)
        return Decisions(chunks, inputs | chosen, self._lengths(chunks), self._executed(tokens) if temperature else {})

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        assert isinstance(chunks, Tensor)
        labels = self.label(self.robot.targets(chunks, obs, self.horizon))
        key = torch.arange(len(chunks), device=chunks.device)
        return Decisions(chunks, self.observe(obs) | labels | {"key": key}, self._lengths(chunks), {})

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        tokens = self._executed(self.rate(inputs, temperature, entropy))
        return {name: Ragged.of(column, self._lengths(inputs["frames"])) for name, column in tokens.items()}

    def blocks(self) -> Sequence[nn.Module]:
        frozen = {inner for module in self.trunk() for inner in module.modules()}
        return [m for m in self.modules() if isinstance(m, TimmBlock | SiglipBlock | Layer) and m not in frozen]

    def pretrained(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.checkpoint[name]) for name in self._stored)

    def stepping(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, as `decide` should call it over and over."""
        return _replayed(function) if self.settings.compile else function

    def critic(self, widths: Sequence[int], activation: Callable[[], nn.Module], last_bias: bool) -> ValueHead:
        """A value head of these widths, or of those of the checkpoint's own."""
        like, names = self.checkpoint.like, (f"value_head.mlp.{2 * index}.weight" for index in range(9))
        own = [len(like[name]) for name in names if name in like]
        last_bias = f"value_head.mlp.{2 * len(own) - 2}.bias" in like if own else last_bias
        return ValueHead([widths[0], *(own or widths[1:])], activation, last_bias)

    def load(self, compute: Compute) -> None:
        """Check the checkpoint against the network, choose what trains, and read the weights unless for `meta`."""
        optional = (*RL_HEADS, *SEPARATE)
        built = {name: tensor for name, tensor in self.state_dict().items() if root(name) != "robot"}
        fresh = {module for module in optional if not self.checkpoint.has(module)}
        used = {root(name) for name in built}
        shapes = {n: t.shape for n, t in self.checkpoint.like.items() if root(n) in used or root(n) not in optional}
        try:
            check_fit({name: t for name, t in built.items() if root(name) not in fresh}, shapes, complete=True)
        except UserError as error:
            raise UserError(f"policy.path={self.checkpoint.path}: {error}") from None
        self.layout = {name: tensor.to("meta") for name, tensor in built.items() if root(name) not in optional}

        for module in list(self.modules()):
            for name in getattr(module, "unused", ()):
                parent, _, child = name.rpartition(".")
                delattr(module.get_submodule(parent), child)
        self._stored = [name for name in self.state_dict() if name in shapes]
        self._choose_trained(whole={*RL_HEADS, *fresh})
        for name, parameter in self.named_parameters():
            if not parameter.requires_grad and parameter.dim() > 1 and root(name) in self.narrowed:
                parameter.data = parameter.data.to(compute.dtype)
        if compute.device.type != "meta":
            self._apply(lambda t: torch.empty_like(t, device=compute.device) if t.is_meta else t)
            targets = self.state_dict()
            for name, value in self.pretrained():
                targets[name].copy_(value)

    def _choose_trained(self, whole: set[str]) -> None:
        """With LoRA, every linear layer outside the trunk gets an adapter, but for the modules that train `whole`."""
        frozen = {inner for module in self.trunk() for inner in module.modules()}
        rank, alpha = self.settings.lora_rank, self.settings.lora_alpha
        for name, module in list(self.named_modules()):
            adapted = rank > 0 and root(name) not in whole
            for own, parameter in module.named_parameters(recurse=False):
                parameter.requires_grad_(module not in frozen and (not adapted or own in whole))
            if adapted and isinstance(module, Linear) and module not in frozen:
                module.add_adapter(rank, alpha or rank)

    def _lengths(self, rows: Tensor) -> Tensor:
        return torch.full((len(rows),), self.max_tokens, device=rows.device)

    def _executed(self, tokens: Columns) -> Columns:
        shape: Any = (-1, self.robot.chunk, self.robot.action_dims)
        return {name: column[:, : shape[1], : shape[2]].expand(shape).flatten() for name, column in tokens.items()}


def root(name: str) -> str:
    return name.partition(".")[0]
