"""The self-check of a tiny language model, with its compiled kernels in the interpreter."""

import tempfile
from pathlib import Path

import torch
import transformers
import work
from gpu import ours_text, shapes, workload
from gpu.job import Job

from triga import builders
from triga.config import recipes
from triga.device import Compute
from triga.training import self_check
from triga.workers import roles

_SIZES = shapes._decoder(width=64, inner=64, depth=1, heads=2, kv_heads=1, vocabulary=300) | {"initializer_range": 0.1}
MODELS = {
    "qwen2": transformers.Qwen2Config(**_SIZES, head_dim=128),
    "deepseek": transformers.DeepseekV3Config(
        **_SIZES | {"num_key_value_heads": 2}, q_lora_rank=None, kv_lora_rank=32, first_k_dense_replace=1
    ),
}
_WITH_WHOLE_SQUARES = 130
"""With prompts and completions of this length, a wholly seen square of FlexAttention's mask has a gradient."""


def gaps(gpu, name, precision, *, acts=True):
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(MODELS[name]).save_pretrained(folder)
        sizes, own = workload.TextSizes(1, 2, 8, 4), [f"policy.tokenizer={work.MODEL}", "trainer.microbatch_tokens=99"]
        config = recipes.load("math_grpo", ours_text._settings(Job(folder, folder, True, own, {}), sizes))
        spec, compute = ours_text._spec(sizes), Compute.detect(precision, gpu=True)
        self_check.cache_folder = lambda: Path(folder)
        self_check.begin_report()
        with gpu:
            if acts:
                prompts = ours_text._ragged([range(5, 25), range(40, 70)])
                self_check.acting(roles.build_engine_policy(config, spec, compute), {"prompt": prompts}, compute)
            self_check._DECISIONS, self_check._TOKENS = 2, _WITH_WHOLE_SQUARES
            trainer = builders.trainer(config).build(roles.build_policy(config, spec, compute), compute)
            trainer.policy.max_tokens = _WITH_WHOLE_SQUARES
            trainer._check_compiled_path(spec)
    return {name: gap for verdict in self_check.end_report() for name, gap in verdict.gaps.items()}
