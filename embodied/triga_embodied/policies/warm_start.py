"""Giving a small policy the weights and statistics of an export, as far as they fit its robot."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from triga import UserError
from triga.config import RunConfig
from triga.policy import Policy, is_critic
from triga.results import exports
from triga.training import store
from triga.weights import assign
from triga_embodied.config import GaussianConfig
from triga_embodied.layers import Standardize
from triga_embodied.validation import warn_of_fresh_layers, warn_of_new_squash
from triga_envs import Spec

_ARCHITECTURE = (
    *("width", "activation", "instruction_features", "position_octaves"),
    *("head", "flow_target", "normalize_actions"),
)
"""The settings that change what weights mean. An export that lacks one has its default."""


def load_weights(policy: Policy, settings: GaussianConfig, spec: Spec, run: RunConfig) -> None:
    """Load `policy.weights`. A layer with any tensor of another shape keeps all its fresh ones.

    The export's learned exploration noise is taken only if this run learns it too, from the same `policy.log_std`.
    """
    folder = Path(str(settings.weights)).expanduser()
    card = exports.read_card(folder)
    if card is None or card["policy"].get("name") != settings.name:
        raise UserError(f"policy.weights={settings.weights} is not an export of policy={settings.name}.")
    for key in (key for key in _ARCHITECTURE if hasattr(settings, key)):
        if (had := card["policy"].get(key, getattr(type(settings), key))) != getattr(settings, key):
            raise UserError(f"the weights to start from were trained with policy.{key}={had}. Set that.")
    stored = dict(store.JoinedTensors(store.load(folder, "policy")))
    targets = dict(policy.named_parameters()) | policy.tensors()
    targets = {name: tensor for name, tensor in targets.items() if not is_critic(name)}
    if (
        "log_std" not in stored
        or not settings.learn_std
        or settings.squash
        or card["policy"].get("log_std") != settings.log_std
    ):
        targets.pop("log_std", None)
    if settings.squash and not card["policy"].get("squash"):
        stored |= _with_log_std_rows(stored, targets, policy.max_tokens)
        warn_of_new_squash(run)
    unfit = {_layer(name) for name in targets if name not in stored or stored[name].shape != targets[name].shape}
    assign(targets, {name: stored[name] for name in targets if _layer(name) not in unfit}, complete=False)
    warn_of_fresh_layers(run, sorted(unfit))
    for name, layer in policy.named_modules():
        if isinstance(layer, Standardize):
            layer.is_trained_on = name not in unfit and bool(layer.count)
    if "image" in (policy.reads or spec.shapes) and card["spec"]["upside_down"] != spec.upside_down:
        run.refuse_unless(
            "turned_frames",
            "the weights to start from were trained on frames the other way up than those of "
            f"{spec.tasks[0]}, and only a published VLA turns its frames.",
        )


def _with_log_std_rows(stored: Mapping[str, Tensor], targets: Mapping[str, Tensor], means: int) -> dict[str, Tensor]:
    """Return the output layer's tensors, which give only means, with zeros for the log standard deviations."""
    return {
        name: torch.cat([tensor, torch.zeros_like(tensor)])
        for name, tensor in stored.items()
        if name in targets and tensor.shape[:1] == (means,) and targets[name].shape == (2 * means, *tensor.shape[1:])
    }


def _layer(tensor_name: str) -> str:
    return tensor_name.rpartition(".")[0] or tensor_name
