"""The stock side of the language model's rows, in transformers and TRL. It runs in .venv-peers."""

import itertools
from typing import Any

import torch
import transformers
import work
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from gpu import workload
from gpu.job import Job
from gpu.timing import Timings, from_steps, now, time_calls
from gpu.workload import Call, TextSizes

LEARNING_RATE = 1e-6
WEIGHT_DECAY = 0.01
TRL_MICROBATCH = 16


def decode(job: Job) -> Timings:
    """Time `generate`, and count each row's tokens up to and including any stop token."""
    sizes = TextSizes.of(job)
    model = _load(job).eval()

    @torch.inference_mode()
    def generate(prompts: tuple[Tensor, Tensor]) -> int:
        ids, mask = (tensor.to(job.device) for tensor in prompts)
        sequences = model.generate(
            ids, attention_mask=mask, max_new_tokens=sizes.completion_tokens, do_sample=True, top_k=0
        )
        completions = sequences[:, ids.shape[1] :].cpu()
        before_stop = (completions != model.config.eos_token_id).cumprod(1).sum(1)
        return int((before_stop + 1).clamp(max=completions.shape[1]).sum())

    return time_calls(workload.calls(job), lambda call: _padded(workload.prompts(call, sizes), "left"), generate)


def train(job: Job, completion_tokens: int) -> Timings:
    """Time a policy gradient update on one group, all in bfloat16, with gradient checkpointing and fused AdamW."""
    sizes = TextSizes.of(job, groups=1, completion_tokens=completion_tokens)
    model = _load(job).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def make_batch(call: Call) -> tuple[Tensor, ...]:
        prompts = torch.tensor(workload.prompts(call, sizes))
        completions, mask = _padded(workload.completions(call, sizes), "right")
        return prompts, completions, mask, torch.from_numpy(workload.rewards(call, sizes.rows))

    def update(batch: tuple[Tensor, ...]) -> int:
        prompts, completions, mask, rewards = (tensor.to(job.device) for tensor in batch)
        # All padding is on the right, so causal attention needs no mask.
        ids = torch.cat([prompts, completions[:, :-1]], 1)
        logits = model(ids, use_cache=False, logits_to_keep=completions.shape[1]).logits
        losses = cross_entropy(logits.flatten(0, 1).float(), completions.flatten(), reduction="none")
        row_losses = (losses.view_as(mask) * mask).sum(1) / mask.sum(1)
        advantages = (rewards - rewards.mean()) / rewards.std()
        (advantages * row_losses).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return int(mask.sum())

    return time_calls(workload.calls(job), make_batch, update)


def grpo_step(job: Job) -> Timings:
    """Time TRL's steps, with float32 weights and bfloat16 arithmetic. They fit without gradient checkpointing."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    sizes = TextSizes.of(job)
    calls = workload.calls(job)
    microbatch = min(TRL_MICROBATCH, sizes.rows)
    config = GRPOConfig(
        job.scratch,
        use_cpu=job.tiny,
        bf16=True,
        model_init_kwargs={"dtype": torch.float32},
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        learning_rate=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        lr_scheduler_type="constant",
        loss_type="grpo",
        num_generations=sizes.group_size,
        max_completion_length=sizes.completion_tokens,
        per_device_train_batch_size=microbatch,
        gradient_accumulation_steps=sizes.rows // microbatch,
        max_steps=len(calls),
        shuffle_dataset=False,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    dataset = Dataset.from_dict({"prompt": workload.questions(job, sizes)})
    clock = _StepClock()
    GRPOTrainer(job.model, _rewards, config, dataset, callbacks=[clock]).train()
    return from_steps(calls, [end - start for start, end in itertools.pairwise(clock.marks)])


class _StepClock(transformers.TrainerCallback):
    """It notes the time at the start of training, and at the end of each step."""

    def __init__(self) -> None:
        self.marks: list[float] = []

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.marks.append(now())

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.marks.append(now())


def _rewards(completions: list[str], **_: Any) -> list[float]:
    return [work.reward(completion) for completion in completions]


def _load(job: Job) -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(job.model, dtype=torch.bfloat16).to(job.device)


def _padded(rows: list[list[int]], side: str) -> tuple[Tensor, Tensor]:
    """Return the ids and their mask. No row of the workload holds the id 0."""
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
    return ids, (ids != 0).long()
