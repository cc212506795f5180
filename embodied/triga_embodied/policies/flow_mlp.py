"""A small flow-matching policy on the simulator's state. Unlike a Gaussian, it can imitate several ways to act."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn

from triga import UserError, seeds
from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns, Ragged
from triga.run import exports
from triga.training import store
from triga_embodied.config import FlowMLPConfig
from triga_embodied.layers import Standardize, perceptron
from triga_embodied.misfits import warn_of_unread_cameras
from triga_envs import Spec

_TIME_FREQUENCIES = 4


class FlowMLP(Policy):
    """Time runs from 1, noise, to 0. A token is one dimension of one action, and scores its negated squared error."""

    rows_alone = 256

    def __init__(self, config: FlowMLPConfig, spec: Spec) -> None:
        super().__init__()
        if "state" not in spec.shapes or len(spec.action_shape) != 1 or any(spec.choices):
            raise UserError(
                f"policy=flow_mlp needs a `state` and actions that are real numbers, unlike {spec.tasks[0]}."
            )
        self.reads = ["state"]
        warn_of_unread_cameras(config.name, spec, self.reads)
        (features,), (self.steered_dims,) = spec.shapes["state"], spec.action_shape
        self._shape, self._steps = (spec.chunk, self.steered_dims), config.denoise_steps
        self.max_tokens = math.prod(self._shape)
        self.standardize = Standardize(features)
        inputs = features + self.max_tokens + 2 * _TIME_FREQUENCIES
        self.network = perceptron(inputs, config.width, self.max_tokens, nn.SiLU, gain=0.01)
        if config.weights:
            self._load(Path(config.weights).expanduser())

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        """Denoise a chunk. A flow has no likeliest action, so it draws its starting noise at any temperature."""
        chunks = self._denoised(obs["state"], seeds.normal(keys, self.max_tokens))
        return Decisions(chunks, {}, self._lengths(chunks), {})

    def denoise(self, obs: Columns, steering: Tensor, keys: Tensor) -> Tensor:
        return self._denoised(obs["state"], steering.repeat(1, self._shape[0]))

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        assert isinstance(chunks, Tensor)
        inputs = {
            "state": obs["state"].float(),
            "chunk": chunks,
            "key": torch.arange(len(chunks), device=chunks.device),
        }
        return Decisions(chunks, inputs, self._lengths(chunks), {})

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        actions, keys = inputs["chunk"].flatten(1), inputs["key"]
        noise, time = seeds.normal(keys, self.max_tokens), seeds.uniform(seeds.key(keys), 1).float()
        errors = self._velocity(inputs["state"], actions.lerp(noise, time), time) - (noise - actions)
        tokens = {"logprob": -errors.square()} | ({"entropy": torch.zeros_like(errors)} if entropy else {})
        return {name: Ragged.of(column.flatten(), self._lengths(actions)) for name, column in tokens.items()}

    def measurements(self, inputs: Columns) -> Tensor | None:
        return inputs.get("state")

    def adapt(self, inputs: Columns) -> None:
        self.standardize.update(inputs["state"])

    def _denoised(self, state: Tensor, noise: Tensor) -> Tensor:
        actions = noise
        for step in range(self._steps):
            time = torch.full_like(noise[:, :1], 1 - step / self._steps)
            actions = actions - self._velocity(state, actions, time) / self._steps
        return actions.unflatten(1, self._shape)

    def _velocity(self, state: Tensor, noisy_actions: Tensor, time: Tensor) -> Tensor:
        angles = time * math.pi * 2 ** torch.arange(_TIME_FREQUENCIES, device=time.device) / 2
        features = [self.standardize(state.float()), noisy_actions, angles.sin(), angles.cos()]
        return self.network(torch.cat(features, 1)).float()

    def _lengths(self, rows: Tensor) -> Tensor:
        return torch.full((len(rows),), self.max_tokens, device=rows.device)

    def _load(self, folder: Path) -> None:
        card = exports.read_card(folder)
        if card is None or card["policy"].get("name") != "flow_mlp":
            raise UserError(f"policy.weights={folder} is not an export of policy=flow_mlp.")
        store.fill(self.tensors(), store.load(folder, "policy"))
