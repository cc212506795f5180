"""Runs the real `lerobot` package's GR00T, in its own venv. It imports nothing of Triga's.

usage: python groot_oracle.py JOBS.json, where each job names a function below and its arguments.
"""

import json
import sys
from pathlib import Path
from unittest.mock import patch

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.groot import processor_groot
from lerobot.policies.groot.groot_n1_7 import GR00TN17, GR00TN17Config
from lerobot.policies.groot.modeling_groot import GrootPolicy
from safetensors.torch import load_file, save_file

from lerobot_oracle import ACTIONS, STATE, configure, random_statistics


def write(folder, network):
    """Save a random network in NVIDIA's layout."""
    torch.manual_seed(0)
    model = GR00TN17(GR00TN17Config(**network), load_backbone_weights=False).float()
    for name, weight in model.named_parameters():  # Some start at zero or one, which would hide mistakes.
        inputs = weight.shape[1] if name.endswith(".W") else weight[0].numel()
        weight.data += torch.randn_like(weight) * (0.1 if weight.dim() == 1 else 0.7 * inputs**-0.5)
    model.save_pretrained(folder, max_shard_size="100KB")


def load(folder, backbone, cameras, embodiment, statistics=None):
    """Load a checkpoint in either layout, as `lerobot-eval` does."""
    with patch.object(processor_groot, "GROOT_N1_7_BACKBONE_MODEL", backbone):
        if Path(folder, "policy_preprocessor.json").exists():
            config = PreTrainedConfig.from_pretrained(folder)
            return GrootPolicy.from_pretrained(folder), *make_pre_post_processors(config, pretrained_path=folder)
        options = {"base_model_path": folder, "embodiment_tag": embodiment, "use_bf16": False}
        config = configure("groot", cameras, options | {"chunk_size": 16, "n_action_steps": 16})
        return GrootPolicy(config), *make_pre_post_processors(config, dataset_stats=statistics)


def save_as_lerobot(folder, to, **options):
    """Save a checkpoint again, as `lerobot-train` does."""
    torch.manual_seed(0)
    statistics = {"observation.state": random_statistics(STATE), "action": random_statistics(ACTIONS)}
    for part in load(folder, **options, statistics=statistics):
        part.save_pretrained(to)


def run(folder, inputs, texts, outputs, **options):
    """Save a checkpoint's actions, and its loss on the given ones. It takes one row at a time, so nothing is padded."""
    given, (policy, before, after) = load_file(inputs), load(folder, **options)
    policy.eval()
    actions, losses = [], []
    for row, text in enumerate(texts):
        own = {name: column[row : row + 1] for name, column in given.items()}
        frames = {name: column.permute(0, 3, 1, 2) / 255 for name, column in own.items() if ".images." in name}
        observation = frames | {"observation.state": own["observation.state"], "task": [text]}
        policy._groot_model.action_head.sample_time = lambda *_, own=own, **__: own["time"]
        with torch.no_grad(), patch.object(torch, "randn", return_value=own["noise"]):
            actions.append(after(policy.predict_action_chunk(before(dict(observation)))))
            losses.append(policy.forward(before(observation | {"action": own["action"]}))[0])
    save_file({"actions": torch.cat(actions), "losses": torch.stack(losses)}, outputs)


def outline(folder):
    """Save the published network's config, with the names and shapes of its tensors as JSON in place of the weights."""
    with torch.device("meta"):
        model = GR00TN17(GR00TN17Config(), load_backbone_weights=False)
    model.config.save_pretrained(folder)
    shapes = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    Path(folder, "model.safetensors").write_text(json.dumps(shapes))


if __name__ == "__main__":
    for function, arguments in json.loads(Path(sys.argv[1]).read_text()):
        globals()[function](**arguments)
