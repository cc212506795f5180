"""What every forked command would import, which takes far longer than a small run does."""

import torch._dynamo  # noqa: F401
import transformers.models.llama.modeling_llama  # noqa: F401

import triga_embodied.policies.mlp  # noqa: F401
import walk  # noqa: F401
