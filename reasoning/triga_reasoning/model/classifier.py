"""A sequence classifier, as a policy whose one action is its score. That lets it run wherever a teacher can."""

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from triga import UserError, pretrained
from triga.policy import Decisions, Policy
from triga.ragged import Column, Columns


class SequenceClassifier(Policy):
    """A reward model. Its score is its one logit, or if it has several labels, the probability of the last."""

    max_tokens = 1
    host_columns = ("prompt",)

    def __init__(self, path: str, dtype: torch.dtype) -> None:
        super().__init__()
        kind, options = AutoModelForSequenceClassification, {"dtype": dtype, "output_loading_info": True}
        self.model, report = pretrained.load(kind, "reward.model", path, **options)
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"reward.model={path} lacks {len(missing)} of its tensors: {', '.join(missing[:8])}.")

    def act(self, obs: Columns, keys: Tensor, temperature: float) -> Decisions:
        """Each text has a pass of its own, so that no score depends on padding, or on the texts beside it."""
        rows = obs["prompt"].values.to(self.model.device).split(obs["prompt"].lengths.tolist())
        logits = torch.cat([self.model(input_ids=ids[None]).logits for ids in rows]).float()
        return self.encode(obs, logits if logits.shape[1] == 1 else logits.softmax(1)[:, -1:])

    def encode(self, obs: Columns, chunks: Column) -> Decisions:
        return Decisions(chunks, {}, torch.ones(len(chunks), dtype=torch.int64), {})

    def score(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        raise NotImplementedError("a reward model is never trained")
