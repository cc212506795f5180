"""Runs the real `lerobot` package, in its own venv. It imports nothing of Triga's.

usage: python lerobot_oracle.py JOBS.json, where each job names a function below and its arguments.
"""

import json
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from lerobot.configs import FeatureType, NormalizationMode, PolicyFeature, PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi05 import modeling_pi05
from lerobot.processor import TokenizerProcessorStep
from safetensors.torch import load_file, save_file

STATE, ACTIONS = 8, 7


@contextmanager
def tiny_paligemma(tokenizer):
    """LeRobot has no setting for a small π0, so its networks' configs are shrunk as they are built."""

    def gemma(variant):
        return modeling_pi0.GemmaConfig(48 if variant == "gemma_2b" else 32, 3, 80, 8, 1, 16)

    def shrunk(build):
        def built(config):
            getattr(config, "text_config", config).vocab_size = 512
            if vision := getattr(config, "vision_config", None):
                vision.update(
                    {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "projection_dim": 48}
                )
            return build(config=config)

        return built

    def tokenizer_step(**options):
        return TokenizerProcessorStep(**options | {"tokenizer_name": tokenizer})

    with ExitStack() as stack:
        for name, module in {"pi0": modeling_pi0, "pi05": modeling_pi05}.items():
            stack.enter_context(patch.object(module, "get_gemma_config", gemma))
            for network in ("PaliGemmaForConditionalGenerationWithPiGemma", "PiGemmaForCausalLM"):
                stack.enter_context(patch.object(module, network, shrunk(getattr(module, network))))
            stack.enter_context(
                patch(f"lerobot.policies.{name}.processor_{name}.TokenizerProcessorStep", tokenizer_step)
            )
        yield


def configure(family, cameras, options):
    inputs = {name: PolicyFeature(FeatureType.VISUAL, (3, 256, 256)) for name in cameras}
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, (STATE,))
    outputs = {"action": PolicyFeature(FeatureType.ACTION, (ACTIONS,))}
    if modes := options.get("normalization_mapping"):
        options = options | {"normalization_mapping": {kind: NormalizationMode(mode) for kind, mode in modes.items()}}
    return make_policy_config(family, input_features=inputs, output_features=outputs, device="cpu", **options)


def random_statistics(size):
    centre, radius = torch.randn(size) / 5, 0.3 + torch.rand(size)
    shifts = {"mean": 0.1, "min": -2, "q01": -1.5, "q10": -1, "q90": 1.1, "q99": 1.4, "max": 2.2}
    return {"std": radius, "count": torch.ones(1)} | {name: centre + shift * radius for name, shift in shifts.items()}


def write(family, folder, cameras, options, tokenizer=None, rename=None):
    """Save a random checkpoint, as `lerobot-train` does."""
    torch.manual_seed(0)
    config = configure(family, cameras, options)
    statistics = {"observation.state": random_statistics(STATE), "action": random_statistics(ACTIONS)}
    with tiny_paligemma(tokenizer):
        policy = get_policy_class(family)(config)
        before, after = make_pre_post_processors(config, dataset_stats=statistics)
    before.steps[0].rename_map = rename or {}
    for weight in policy.parameters():  # Some start at zero or one, which would hide mistakes.
        weight.data += torch.randn_like(weight) * (0.1 if weight.dim() == 1 else 0.7 * weight[0].numel() ** -0.5)
    for part in (policy, before, after):
        part.save_pretrained(folder)


def run(folder, inputs, texts, outputs):
    """Load a checkpoint as `lerobot-eval` does. Save its actions, and its loss on the given ones."""
    given = load_file(inputs)
    config = PreTrainedConfig.from_pretrained(folder)
    with tiny_paligemma(None):
        policy = get_policy_class(config.type).from_pretrained(folder, strict=True).float().eval()
    # π0's loader reports a failure and goes on with random weights, and this raises. It also undoes any rounding.
    policy.load_state_dict(load_file(Path(folder, "model.safetensors")), strict=True)
    before, after = make_pre_post_processors(config, pretrained_path=folder)
    frames = {name: column.permute(0, 3, 1, 2) / 255 for name, column in given.items() if ".images." in name}
    observation = frames | {"observation.state": given["observation.state"], "task": texts}
    with torch.no_grad():
        actions = after(policy.predict_action_chunk(before(dict(observation)), noise=given["noise"]))
        policy.model.sample_noise = lambda *_: given["noise"]
        policy.model.sample_time = lambda *_: given["time"]
        losses, _ = policy.forward(before(observation | {"action": given["action"]}), reduction="none")
    save_file({"actions": actions[:, : config.n_action_steps].contiguous(), "losses": losses}, outputs)


def outline(family, folder, cameras, tokenizer):
    """Save a full-size checkpoint, with the names and shapes of its tensors as JSON in place of the weights."""
    config = configure(family, cameras, {})
    statistics = {"observation.state": random_statistics(STATE), "action": random_statistics(ACTIONS)}
    with tiny_paligemma(tokenizer):
        before, after = make_pre_post_processors(config, dataset_stats=statistics)
    for part in (config, before, after):
        part.save_pretrained(folder)
    config.device = "meta"
    with torch.device("meta"):
        policy = get_policy_class(family)(config)
    shapes = {name: list(tensor.shape) for name, tensor in policy.state_dict().items()}
    Path(folder, "model.safetensors").write_text(json.dumps(shapes))


if __name__ == "__main__":
    for function, arguments in json.loads(Path(sys.argv[1]).read_text()):
        globals()[function](**arguments)
