"""Cache the models of the small recipes, so that the tests and those recipes need no network afterwards."""

import sys

from transformers import AutoModel, AutoTokenizer, GenerationConfig

from triga import pretrained
from triga.config import recipes

for recipe, loaders in {
    "arithmetic_grpo_smollm": (AutoTokenizer, AutoModel, GenerationConfig),
    "maniskill_ppo_smallvla": (AutoTokenizer, AutoModel),
}.items():
    for loader in loaders:
        pretrained.load(loader, "policy.path", recipes.load(recipe).policy.path)
pretrained.fetch("policy.path", "HuggingFaceTB/SmolVLM-256M-Instruct", ["*.json", "*.txt", "model.safetensors"])
if "--smolvlm2" in sys.argv:
    pretrained.fetch("policy.path", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", ["*.json", "*.txt", "*.safetensors"])
    pretrained.fetch("policy.path", "HuggingFaceTB/SmolVLM2-500M-Video-Instruct", ["*.json", "*.txt"])
