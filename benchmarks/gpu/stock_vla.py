"""The stock side of the OpenVLA and OFT rows. It runs in .venv-peers."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpu import shapes, stock_model, workload
from gpu.job import Job
from gpu.stock_model import Inputs, Processor
from gpu.timing import Timings, time_calls
from gpu.workload import Call

MICROBATCH = 32


def oft_act(job: Job, rows: int) -> Timings:
    """Time drawing a chunk for each row, in one pass."""
    model = stock_model.build(job).eval()

    def decide(inputs: Inputs) -> Tensor:
        return torch.multinomial(model.chunk_logprobs(inputs).exp().flatten(0, 1), 1)

    return _act(job, rows, decide)


def openvla_act(job: Job, rows: int) -> Timings:
    """Time `generate` on an action's seven tokens."""
    model = stock_model.build(job).eval()

    def decide(inputs: Inputs) -> Tensor:
        embeddings, mask = model.embed(inputs)
        return model.llama.generate(
            inputs_embeds=embeddings,
            attention_mask=mask.long(),
            max_new_tokens=workload.ACTION_DIMS,
            do_sample=True,
            top_k=0,
        )

    return _act(job, rows, decide)


def oft_update(job: Job, rows: int) -> Timings:
    """Time a policy gradient update from a batch on the host, with the Llama's layers recomputed, and fused AdamW."""
    rows = job.size(rows, tiny=4)
    microbatch = job.size(MICROBATCH, tiny=2)
    processor = Processor(job)
    model = stock_model.build(job).train()
    model.llama.gradient_checkpointing_enable()
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(adapters, lr=1e-4, weight_decay=0.01, fused=True)
    bin_count = shapes.OPENVLA_ACTION_IDS.stop - shapes.OPENVLA_ACTION_IDS.start

    def collect(call: Call) -> tuple[Tensor, list[Tensor], Tensor, Tensor]:
        frames, instructions = _observe(call, rows)
        bins = torch.randint(bin_count, (rows, workload.OFT_CHUNK * workload.ACTION_DIMS, 1))
        rewards = torch.from_numpy(workload.rewards(call, rows))
        return processor.resize(frames).cpu(), processor.tokenize(instructions), bins, rewards - rewards.mean()

    def update(batch: tuple[Tensor, list[Tensor], Tensor, Tensor]) -> int:
        frames, prompts, bins, advantages = batch
        bins = bins.to(job.device)
        advantages = advantages.to(job.device)
        for start in range(0, rows, microbatch):
            part = slice(start, start + microbatch)
            logprobs = model.chunk_logprobs(processor.collate(frames[part], prompts[part]))
            chosen = logprobs.gather(-1, bins[part]).mean((1, 2))
            loss = -(advantages[part] * chosen).sum() / rows
            loss.backward()
        torch.nn.utils.clip_grad_norm_(adapters, 10.0)
        optimizer.step()
        optimizer.zero_grad()
        return rows

    return time_calls(workload.calls(job), collect, update)


def _act(job: Job, rows: int, decide: Callable[[Inputs], Tensor]) -> Timings:
    """Time the whole way from observations on the host to action tokens on the host."""
    rows = job.size(rows, tiny=2)
    processor = Processor(job)

    @torch.inference_mode()
    def act(observations: tuple[Tensor, list[str]]) -> int:
        frames, instructions = observations
        inputs = processor.collate(processor.resize(frames), processor.tokenize(instructions))
        decide(inputs).cpu()
        return rows

    return time_calls(workload.calls(job, timed=24), lambda call: _observe(call, rows), act)


def _observe(call: Call, rows: int) -> tuple[Tensor, list[str]]:
    return torch.from_numpy(workload.frames(call, rows)), workload.instructions(call, rows)
