"""Tiny models and layouts for Megatron, and what the torch trainer gives for them."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from common import same, write_model
from ranks import collect, relative_error, started, tensors
from triga.config import recipes
from triga.training import store
from updates import EXACT, SEVEN

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
SHORT = {"rope_theta": 100.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama": ("llama", HEADS | {"rope_parameters": LLAMA3 | SHORT, "num_hidden_layers": 3}),
    "qwen2": ("qwen2", HEADS | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {}),  # one key head, which two ranks must share
    "qwen3_moe": ("qwen3_moe", HEADS | {"num_experts_per_tok": 2, "norm_topk_prob": True}),
    "moonlight": ("deepseek_v3", {"rms_norm_eps": 1e-2, "n_shared_experts": 2}),
    "deepseek_r1": (
        "deepseek_v3",
        {"q_lora_rank": 24, "n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}
        | {"rope_parameters": YARN | SHORT, "max_position_embeddings": 64},
    ),
}
MIXTURES = ("qwen3_moe", "moonlight", "deepseek_r1")
LAYOUTS = {
    "DP=2": [],
    "TP=2": ["trainer.tensor_parallel=2"],
    "PP=2": ["trainer.pipeline_parallel=2"],
    "CP=2": ["trainer.context_parallel=2"],
    "EP=2": ["trainer.expert_parallel=2"],
}
DEMANDING = [
    "algorithm.kl_coef=0.1",
    "algorithm.entropy_coef=0.01",
    "rollout.temperature=0.7",
    "optim.weight_decay=0.1",
]
THRIFTY = ["trainer.gradient_checkpointing=true", "trainer.offload_optimizer=true"]


def write_varied(folder, name):
    """Norms and biases start out all alike, and would hide a mix-up."""
    architecture, sizes = MODELS[name]
    file = write_model(folder, architecture, sizes=sizes) / "model.safetensors"
    varied = {key: t + 0.2 * torch.randn_like(t) * (t.dim() == 1) for key, t in load_file(file).items()}
    save_file(varied, file, {"format": "pt"})
    return folder


def update(config, spec, batch, folder, step=1, load=None, gpu=False):
    """What the trainer streams before and after one update. The rest is in the checkpoint."""
    trainer, before = started(config, spec, load, gpu)
    logprobs = trainer.score(trainer.loader(batch)).logprob
    result = trainer.train_step(batch, step).metrics
    trainer.release()
    folder.mkdir(parents=True, exist_ok=True)
    trainer.save(folder)
    return {"before": before, "logprobs": logprobs, "after": tensors(trainer), "metrics": result, "folder": folder}


def stored(result, name):
    return dict(store.JoinedTensors(store.load(result["folder"], name)))


def check(actual, expected, tolerance=1e-4):
    """With `optim.beta1=0`, Adam's first moment is the clipped gradient."""
    assert expected["metrics"]["grad_norm"] > 0 and not same(actual["before"], actual["after"])
    assert actual["metrics"] == pytest.approx(expected["metrics"], rel=tolerance, abs=tolerance / 10)
    ours, theirs = (stored(result, "optimizer") for result in (actual, expected))
    assert ours.keys() == theirs.keys()
    for key in ours:  # one by one, so that a small tensor cannot hide
        assert relative_error({key: ours[key]}, {key: theirs[key]}) < 10 * tolerance, key
    assert relative_error(actual["after"], expected["after"]) < tolerance
    assert same(stored(actual, "policy"), actual["after"])


class Bench:
    """A batch for each model, and what the torch trainer makes of it in one process."""

    def __init__(self, text, folder, *common):
        self._text, self._folder, self._common, self._models = text, folder, [*EXACT, *SEVEN, *DEMANDING, *common], {}

    def config(self, model, *overrides):
        return recipes.load(str(self._text), [*self._common, f"policy.path={self._folder / model}", *overrides])

    def data(self, model):
        if model not in self._models:
            write_varied(self._folder / model, model)
            self._models[model] = collect(self.config(model, "rollout.groups=2"))
        return self._models[model]

    def work(self, model, name, *overrides, **options):
        data = self.data(model)
        return partial(update, self.config(model, *overrides), *data, self._folder / "saved" / model / name, **options)

    def expected(self, model):
        return self.work(model, "torch")()
