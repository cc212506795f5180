"""What the families share: checking and loading a checkpoint, freezing, LoRA, and a decision's columns."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from triga import UserError
from triga.capabilities import (
    IS_BAD,
    AugmentsDemonstrations,
    CachesFrozenFeatures,
    CountsFlops,
    CriticEncoder,
    HasAutocastWeights,
    HasFrozenModules,
    HasMeasurements,
    HoldsGraphs,
    LoadsLazily,
    ModelFlops,
    flops_per_token,
    matrices_in,
)
from triga.compilation.blocks import compile_blocks
from triga.compilation.compiler import Compiler
from triga.compilation.graphs import Graphs
from triga.compilation.padding import ACTING_SIZES, TRAINING_SIZES, bucket_size, padded_rows
from triga.compilation.training_graphs import replayable
from triga.config import Config
from triga.device import Compute, upload
from triga.policy import NOISE_KEYS, Decisions, Policy
from triga.ragged import Column, Columns, Ragged, size
from triga.weights import check_fit
from triga_embodied.encoder import encoder_of
from triga_embodied.validation import warn_of_fresh_layers
from triga_embodied.vla.checkpoints.checkpoint import SEPARATE, Checkpoint
from triga_embodied.vla.config import VLAConfig
from triga_embodied.vla.inputs import VLAInputs
from triga_embodied.vla.nn.block import blocks_in
from triga_embodied.vla.nn.linear import Linear, ValueHead
from triga_embodied.vla.robot import prompts
from triga_embodied.vla.robot.adapter import AUGMENTATION_KEYS, Robot
from triga_envs import Spec

RL_HEADS = ("value_head", "noise_head", "log_std")
"""What RL adds to a network. They are trained whole, and the authors' loaders never see them."""
_PROMPT_MULTIPLE = 16
"""On the compiled path, prompts are padded to a multiple of this."""


Inputs = TypeVar("Inputs", bound=VLAInputs)


class VLA(
    Policy,
    AugmentsDemonstrations,
    CachesFrozenFeatures,
    CountsFlops,
    HasAutocastWeights,
    HasFrozenModules,
    HasMeasurements,
    HoldsGraphs,
    LoadsLazily,
    Generic[Inputs],
):
    """The base of the published vision-language-action policies.

    A token is one dimension of one action. Modules have their published names.

    A subclass builds on `meta` what the checkpoint must hold, and on the CPU the heads that it may lack. Then it
    calls `load`.
    """

    eval_batch_size = 16
    inputs_type: type[Inputs]
    """The family's record of inputs, whose fields are the columns that its decisions keep."""
    low_precision_modules: ClassVar[tuple[str, ...]]
    """The modules whose frozen matrices are held in the precision of the arithmetic."""
    layout: dict[str, Tensor]
    """The published network's tensors, on `meta`. It includes those that no action depends on, which are not held."""

    def __init__(self, settings: VLAConfig, config: Config, spec: Spec, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.settings, self.checkpoint, self._run_settings = settings, checkpoint, config.run
        self.env_spec = spec
        self.horizon = settings.action_horizon or spec.chunk
        if self.horizon < spec.chunk:
            raise UserError(f"env.chunk={spec.chunk} is more than the {self.horizon} actions that the policy predicts.")
        self.robot = Robot(settings, spec, checkpoint.folder, config)
        self.max_tokens, self.reads = spec.chunk * self.robot.action_dims, self.robot.reads
        self.value_head: ValueHead | None = None
        self._graphs = Graphs(self.compiler)

    @abstractmethod
    def observe(self, obs: Columns) -> Columns:
        """Turn observations into the columns that the network reads: `frames`, `prompt` and any `state`."""

    @abstractmethod
    def decide(self, inputs: Inputs, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        """Return normalised actions, the further inputs that `log_probs` needs for them, and their tokens' scores."""

    @abstractmethod
    def imitation_columns(self, targets: Tensor) -> Columns:
        """Return the further columns that score demonstrated actions, given as [decisions, horizon, dimensions]."""

    @abstractmethod
    def log_probs(self, inputs: Inputs, temperature: float, entropy: bool) -> Columns:
        """Score as `score` does, in columns that broadcast to [decisions, horizon, dimensions]."""

    @abstractmethod
    def run_frozen_modules(self, inputs: Inputs) -> Columns:
        """Run the frozen modules, and return their outputs under the names of the fields that hold them."""

    @abstractmethod
    def pad_prompts(self, prompt: Ragged | prompts.Padded, device: torch.device) -> prompts.Padded:
        """Lay the prompts out as the network reads them, to a multiple of `prompt_multiple`."""

    @abstractmethod
    def tokens_by_module(self, inputs: Columns) -> Iterator[tuple[nn.Module, Tensor | int]]:
        """Yield each vision tower and decoder with the tokens that a decision sends through it when it is scored."""

    @abstractmethod
    def write_files(self, folder: Path) -> None:
        """Write all that the authors' loader reads, but for the weights."""

    def as_stored(self, name: str, read: Callable[[], Tensor]) -> tuple[torch.Size, Callable[[], Tensor]]:
        """Return the shape that a tensor has in an export, and what gives its value there. `read` gives it as held."""
        return self.layout[name].shape, read

    def weight_files(self, tensors: Mapping[str, Tensor], folder: Path) -> dict[str, dict[str, str]]:
        """Lay out the `tensors` of an export, which are on `meta`, and write any index of them into `folder`.

        Return each file's name with its contents: the name that a tensor has there, and the name that it has here.
        """
        return {"model.safetensors": {name: name for name in tensors}}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def prompt_multiple(self) -> int:
        return _PROMPT_MULTIPLE if self.compiler.enabled else 1

    def use_compiler(self, compiler: Compiler) -> None:
        """Take the compiled path, on which the frozen blocks are compiled too."""
        self.compiler = compiler
        self._graphs = Graphs(compiler)
        compile_blocks(blocks_in(self), compiler)

    def free_graphs(self) -> None:
        self._graphs.clear()

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        inputs = self.observe(obs)
        actions, chosen, tokens = self.run_decide(inputs, keys, temperature)
        chunks = self.robot.commands(actions, obs)
        return Decisions(chunks, inputs | chosen, self._lengths(chunks), self._executed(tokens) if temperature else {})

    def run_decide(self, inputs: Columns, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        """Call `decide` with these columns, on the compiled path if the policy takes it."""
        decide = self._decide_in_one_graph if self.compiler.enabled else self._decide_on_columns
        return decide(inputs, keys, temperature)

    def pad_columns(self, inputs: Columns) -> Columns:
        """Pad the ragged columns, since a CUDA graph takes only dense tensors on the device."""
        return inputs | {"prompt": self.pad_prompts(inputs["prompt"], inputs["frames"].device)}

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        assert isinstance(chunks, Tensor)
        labels = self.imitation_columns(self.robot.targets(chunks, obs, self.horizon))
        key = torch.arange(len(chunks), device=chunks.device)
        return Decisions(chunks, self.observe(obs) | labels | {NOISE_KEYS: key}, self._lengths(chunks), {})

    def augment_demonstrations(self, obs: Columns, keys: Tensor) -> Columns:
        """Hand the keys on to `Robot.frames`, which augments the frames once it has resized them."""
        return obs if self.settings.augment == "none" else obs | {AUGMENTATION_KEYS: keys}

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        count = len(inputs["frames"])
        dense = self.pad_columns(self._with_filler_rows(inputs, TRAINING_SIZES))
        scored = replayable(self._log_probs_of_columns, dense, temperature, entropy)
        tokens = self._executed({name: column[:count] for name, column in scored.items()})
        return {name: Ragged.of(column, self._lengths(inputs["frames"])) for name, column in tokens.items()}

    def measurements(self, inputs: Columns) -> Tensor | None:
        return inputs.get("state")

    def build_value_encoder(self) -> CriticEncoder:
        return encoder_of(self.env_spec.shapes, self.reads)

    def blocks(self) -> Sequence[nn.Module]:
        frozen = {inner for module in self.frozen_modules() for inner in module.modules()}
        return [block for block in blocks_in(self) if block not in frozen]

    def autocast_weights(self) -> set[nn.Parameter]:
        return matrices_in(blocks_in(self))

    def frozen_features(self, inputs: Columns) -> Columns:
        count = len(inputs["frames"])
        dense = self.pad_columns(self._with_filler_rows(inputs, TRAINING_SIZES))
        outputs = replayable(self._run_frozen_on_columns, dense)
        return {name: column[:count] for name, column in outputs.items()}

    def model_flops(self, inputs: Columns) -> ModelFlops:
        """Count the arithmetic of scoring these decisions.

        Only the blocks' matrices are counted. At a few hundred tokens, attention adds about a fiftieth.
        """
        trained = set(self.blocks())
        update, frozen = torch.zeros(2, len(inputs["frames"]), dtype=torch.float64)
        for module, tokens in self.tokens_by_module(inputs):
            for block in blocks_in(module):
                total = update if block in trained else frozen
                total += tokens * flops_per_token(block.parameters(), backward=block in trained)
        return ModelFlops(update, frozen)

    def pretrained(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.checkpoint[name]) for name in self._stored)

    def build_value_head(
        self, widths: Sequence[int], activation: Callable[[], nn.Module], last_bias: bool
    ) -> ValueHead:
        """Return a value head of these widths, or of those of the checkpoint's own."""
        like, names = self.checkpoint.like, (f"value_head.mlp.{2 * index}.weight" for index in range(9))
        own = [len(like[name]) for name in names if name in like]
        last_bias = f"value_head.mlp.{2 * len(own) - 2}.bias" in like if own else last_bias
        return ValueHead([widths[0], *(own or widths[1:])], activation, last_bias)

    def load(self, compute: Compute, new_modules: Sequence[str] = ()) -> None:
        """Check the checkpoint against the network, choose what trains, and read the weights unless for `meta`.

        `new_modules` belong to the published network, but start from their initial weights and train whole.
        """
        self.host_columns = ("instruction", "prompt", IS_BAD, *self.robot.host_cameras)
        optional = (*RL_HEADS, *SEPARATE)
        built = {name: tensor for name, tensor in self.state_dict().items() if root(name) != "robot"}
        if self._run_settings.init_from:
            self._forget_unfit_heads({name: tensor for name, tensor in built.items() if root(name) in optional})
        fresh = {module for module in optional if not self.checkpoint.has(module)} | set(new_modules)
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
            if not parameter.requires_grad and parameter.dim() > 1 and root(name) in self.low_precision_modules:
                parameter.data = parameter.data.to(compute.dtype)
        if compute.device.type != "meta":
            self._apply(lambda t: torch.empty_like(t, device=compute.device) if t.is_meta else t)
            targets = self.state_dict()
            for name, value in self.pretrained():
                targets[name].copy_(value)

    def _forget_unfit_heads(self, heads: dict[str, Tensor]) -> None:
        """Have those of the checkpoint's heads start afresh that were made for another robot's state or actions."""
        stored = self.checkpoint.like
        unfit = sorted({root(name) for name, tensor in heads.items() if stored.get(name, tensor).shape != tensor.shape})
        for head in unfit:
            if any(module is getattr(self, head) for module in self.frozen_modules()):
                raise UserError(f"the {head} must start afresh for this robot, and policy.freeze would freeze it.")
            self.checkpoint.forget(head)
        warn_of_fresh_layers(self._run_settings, unfit)

    def _choose_trained(self, whole: set[str]) -> None:
        """Choose which parameters train.

        With LoRA, every linear layer that is not frozen gets an adapter, but for the modules that train `whole`.
        """
        frozen = {inner for module in self.frozen_modules() for inner in module.modules()}
        rank, alpha = self.settings.lora_rank, self.settings.lora_alpha
        for name, module in list(self.named_modules()):
            adapted = rank > 0 and root(name) not in whole
            for own, parameter in module.named_parameters(recurse=False):
                parameter.requires_grad_(module not in frozen and (not adapted or own in whole))
            if adapted and isinstance(module, Linear) and module not in frozen:
                module.add_adapter(rank, alpha or rank)

    def _log_probs_of_columns(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        return self.log_probs(self.inputs_type(**inputs), temperature, entropy)

    def _run_frozen_on_columns(self, inputs: Columns) -> Columns:
        return self.run_frozen_modules(self.inputs_type(**inputs))

    def _decide_on_columns(self, inputs: Columns, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        return self.decide(self.inputs_type(**inputs), keys, temperature)

    def _decide_in_one_graph(
        self, inputs: Columns, keys: Tensor, temperature: float
    ) -> tuple[Tensor, Columns, Columns]:
        """Give `decide` dense tensors of a few shapes, so that all its tokens or denoising steps are one CUDA graph."""
        dense = self.pad_columns(self._with_filler_rows(inputs | {"keys": keys}, ACTING_SIZES))
        padded_keys = dense.pop("keys")
        outputs = self._graphs.call(self._decide_on_columns, dense, padded_keys, temperature)
        return tree_map_only(Tensor, lambda column: column[: len(keys)], outputs)

    def _with_filler_rows(self, inputs: Columns, sizes_per_doubling: int) -> Columns:
        """On the compiled path, repeat the last decision up to one of a few batch sizes."""
        count = size(inputs)
        wanted = bucket_size(count, sizes_per_doubling)
        if wanted == count or not self.compiler.enabled:
            return inputs
        rows = padded_rows(count, wanted)
        return {
            name: column[rows] if isinstance(column, Ragged) else column[upload(rows, column.device)]
            for name, column in inputs.items()
        }

    def _lengths(self, rows: Tensor) -> Tensor:
        return torch.full((len(rows),), self.max_tokens, device=rows.device)

    def _executed(self, tokens: Columns) -> Columns:
        """Keep the tokens of the actions that run and of the dimensions that the robot has, end to end."""
        chunk, dims = self.robot.chunk, self.robot.action_dims
        return {name: column[:, :chunk, :dims].expand(-1, chunk, dims).flatten() for name, column in tokens.items()}


def root(name: str) -> str:
    return name.partition(".")[0]
