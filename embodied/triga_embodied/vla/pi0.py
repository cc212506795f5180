"""π0 and π0.5: a small Gemma, the expert, attends to the prefix and turns noise into a chunk."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from triga import UserError, seeds
from triga.config import Config
from triga.device import Compute
from triga.ragged import Columns, Ragged
from triga_embodied import normal
from triga_embodied.vla import files, flow, prompts, sizes, statistics
from triga_embodied.vla.base import VLA
from triga_embodied.vla.checkpoint import Checkpoint
from triga_embodied.vla.config import Pi0Config, Pi05Config
from triga_embodied.vla.decoder import Context, Decoder
from triga_embodied.vla.linear import Precise, holder
from triga_embodied.vla.paligemma import PaliGemma
from triga_embodied.vla.sizes import FLOW_DIMS
from triga_envs import Spec


class Pi0(VLA):
    """π0 reads the state and the time as tokens. π0.5 has the time in its norms, and any state in its prompt.

    A decision keeps the `chain` of noisy actions around its scored steps, and the index of the `first` of those:
    one step under Flow-SDE, and all under Flow-Noise. Log-probs, entropies and values follow RLinf's definitions.
    """

    narrowed = ("paligemma_with_expert",)
    settings: Pi0Config

    def __init__(
        self, settings: Pi0Config, config: Config, spec: Spec, checkpoint: Checkpoint, compute: Compute
    ) -> None:
        super().__init__(settings, config, spec, checkpoint)
        if max(self.robot.action_dims, self.robot.state_dims * settings.sees_state) > FLOW_DIMS:
            raise UserError(f"policy={settings.name} takes {FLOW_DIMS} dimensions at most. See policy.state_dims.")
        size = sizes.pi0(files.read_json(checkpoint.folder / "config.json", optional=True))
        self._adaptive, self._width = isinstance(settings, Pi05Config), size.expert.width
        self.prompt = prompts.GemmaPrompts(settings.tokenizer, checkpoint.folder, settings.longest, size.vocabulary)
        width, from_prefix = self._width, config.algorithm.critic and settings.value_from != "expert"
        padded_to = settings.longest if from_prefix and settings.value_from == "padded_prefix" else None
        with torch.device("meta"):
            decoder = Decoder(size.expert, "adaptive" if self._adaptive else "gemma")
            expert = holder(model=decoder, lm_head=holder(weight=torch.empty(size.vocabulary, width)))
            self.paligemma_with_expert: Any = holder(
                paligemma=PaliGemma(size, output=from_prefix, padded_to=padded_to), gemma_expert=expert
            )
            self.unused = ["paligemma_with_expert.gemma_expert.lm_head"]
            self.action_in_proj, self.action_out_proj = Precise(FLOW_DIMS, width), Precise(width, FLOW_DIMS)
            if self._adaptive:
                self.time_mlp_in, self.time_mlp_out = Precise(width, width), Precise(width, width)
            else:
                self.state_proj = Precise(FLOW_DIMS, width)
                self.action_time_mlp_in, self.action_time_mlp_out = Precise(2 * width, width), Precise(width, width)
        learned = settings.noise == "flow_noise"
        self.noise_head = flow.NoiseHead(width, settings.min_std, settings.max_std) if learned else None
        if config.algorithm.critic:
            widths = [size.prefix.width, 1024, 512, 256, 1] if from_prefix else [width, 512, 256, 128, 1]
            self.value_head = self.critic(widths, nn.ReLU, last_bias=True)
        self.load(compute)

    @property
    def prefix(self) -> PaliGemma:
        return self.paligemma_with_expert.paligemma

    def trunk(self) -> Sequence[nn.Module]:
        return {"nothing": [], "vision": [self.prefix.model.vision_tower], "backbone": [self.prefix]}[
            self.settings.freeze
        ]

    def cost(self, inputs: Columns) -> Tensor:
        steps = self.settings.denoise_steps if self.noise_head else 1
        return inputs["prompt"].lengths + sizes.PATCHES * self.settings.cameras + steps * (self.horizon + 1)

    def observe(self, obs: Columns) -> Columns:
        frames, texts = self.robot.frames(obs), self.robot.instructions(obs)
        state = self.robot.state(obs) if self.settings.sees_state else None
        written: Any = state.cpu() if state is not None and self._adaptive else [None] * len(texts)
        inputs = {"frames": frames, "prompt": prompts.pack(list(map(self.prompt, texts, written)), frames.device)}
        return inputs if state is None or self._adaptive else inputs | {"state": _widen(state)}

    def label(self, targets: Tensor) -> Columns:
        return {"actions": _widen(targets)}

    def digest(self, inputs: Columns) -> Columns:
        if self.settings.freeze == "vision":
            return {"features": self.prefix.see(inputs["frames"])}
        (valid, layers), summary = self.prefix(inputs)
        cache = Ragged.of(torch.stack(layers, 2)[valid], valid.sum(1))
        return {"cache": cache} | ({} if summary is None else {"summary": summary})

    def draw(self, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """[decisions, count, horizon, 32] normal draws, and a uniform one for each decision."""
        noise = seeds.normal(keys, count * self.horizon * FLOW_DIMS).view(len(keys), count, self.horizon, FLOW_DIMS)
        return noise, seeds.uniform(seeds.key(keys), 1)[:, 0]

    def decide(self, inputs: Columns, keys: Tensor, temperature: float) -> tuple[Tensor, Columns, Columns]:
        steps, (context, summary) = self.settings.denoise_steps, self._context(inputs)
        noise, uniform = self.draw(keys, 1 + steps if temperature else 1)
        first = (uniform * steps).long() * (self.noise_head is None)
        chain, taken, advance = [noise[:, 0]], [], self.stepping(Pi0._step)
        state = {"state": inputs["state"]} if "state" in inputs else {}
        for step in range(steps):
            plain, *rest = advance(self, state, context, chain[-1], torch.full_like(first, step), temperature or 1.0)
            taken.append(rest)
            noisy = ((first == step) | (self.noise_head is not None))[:, None, None]
            chain.append(torch.where(noisy, rest[0] + rest[1] * noise[:, 1 + step], plain) if temperature else plain)
        count, rows = steps if self.noise_head else 1, torch.arange(len(keys), device=keys.device)[:, None]
        scored = first[:, None] + torch.arange(count + 1, device=keys.device)
        chosen = {"chain": torch.stack(chain, 1)[rows, scored], "first": first}
        means, stds, hidden = (torch.stack(parts, 1) for parts in zip(*taken, strict=True))
        tokens = self._tokens(chosen["chain"], means[rows, scored[:, :-1]], stds[rows, scored[:, :-1]], False)
        return chain[-1], chosen, tokens | self._value(hidden, summary)

    def rate(self, inputs: Columns, temperature: float, entropy: bool) -> Columns:
        context, summary = self._context(inputs)
        if "key" in inputs:
            noise, uniform = self.draw(inputs["key"], 1)
            errors, hidden = self.errors(inputs, context, noise[:, 0], flow.training_time(uniform))
            tokens = {"logprob": -errors.mean((1, 2), keepdim=True)}
            tokens |= {"entropy": torch.zeros_like(errors)} if entropy else {}
            return tokens | self._value(hidden[:, None], summary)
        # The chain is known, so all its steps go through the expert together.
        chain, count = inputs["chain"], inputs["chain"].shape[1] - 1
        steps = (inputs["first"][:, None] + torch.arange(count, device=chain.device)).flatten()
        if count > 1:
            valid, *layers = (part.repeat_interleave(count, 0) for part in (context.valid, *context.layers))
            context = Context(valid, layers)
            inputs = {"state": inputs["state"].repeat_interleave(count, 0)} if "state" in inputs else {}
        _, *taken = self._step(inputs, context, chain[:, :-1].flatten(0, 1), steps, temperature)
        means, stds, hidden = (part.unflatten(0, (-1, count)) for part in taken)
        return self._tokens(chain, means, stds, entropy) | self._value(hidden, summary)

    def errors(self, inputs: Columns, context: Context, noise: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """The squared errors of flow matching, and the expert's hidden states."""
        actions = inputs["actions"]
        hidden = self.expert(inputs, context, actions.lerp(noise, time[:, None, None]), time)
        return (self.action_out_proj(hidden) - (noise - actions)).square(), hidden

    def expert(self, inputs: Columns, context: Context, x: Tensor, time: Tensor) -> Tensor:
        """[decisions, horizon, width]: the hidden states of noisy actions `x`."""
        tokens, clock = self.action_in_proj(x), flow.embed_time(time, self._width)
        decoder = self.paligemma_with_expert.gemma_expert.model
        if self._adaptive:
            return decoder(tokens, past=context, condition=silu(self.time_mlp_out(silu(self.time_mlp_in(clock)))))[0]
        tokens = torch.cat([tokens, clock[:, None].expand_as(tokens)], -1)
        tokens = self.action_time_mlp_out(silu(self.action_time_mlp_in(tokens)))
        is_action = torch.arange(1 + self.horizon, device=x.device) > 0
        tokens = torch.cat([self.state_proj(inputs["state"])[:, None], tokens], 1)
        return decoder(tokens, sees=is_action[:, None] | ~is_action, past=context)[0][:, 1:]

    def write_files(self, folder: Path) -> None:
        config = files.read_json(self.checkpoint.folder / "config.json", optional=True)
        (folder / "config.json").write_text(json.dumps(config | {"action_horizon": self.horizon}, indent=2) + "\n")
        shutil.copyfile(self.prompt.file, folder / prompts.PALIGEMMA)
        statistics.write_openpi(folder, self.robot.key, self.robot.statistics)

    def _context(self, inputs: Columns) -> tuple[Context, Tensor | None]:
        if "cache" not in inputs:
            return self.prefix(inputs)
        cache, valid = inputs["cache"].padded()
        return Context(valid, cache.unbind(2)), inputs.get("summary")

    def _step(
        self, inputs: Columns, context: Context, x: Tensor, step: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Where a plain step leads; the mean and standard deviation of a noisy one; and the hidden states."""
        delta = 1 / self.settings.denoise_steps
        time = 1 - step.double() * delta
        hidden = self.expert(inputs, context, x, time)
        velocity = self.action_out_proj(hidden)
        plain = x - delta * velocity
        if self.noise_head:
            return plain, plain, temperature * self.noise_head(hidden), hidden
        level = temperature * self.settings.noise_level
        return plain, *flow.sde(x, velocity, time.float()[:, None, None], delta, level), hidden

    def _tokens(self, chain: Tensor, means: Tensor, stds: Tensor, entropy: bool) -> Columns:
        """Under Flow-Noise, the mean over the steps and the first draw. Flow-SDE's noise is fixed, with entropy 0."""
        deviations, log_stds = chain[:, 1:] - means, stds.log()
        if self.noise_head:
            deviations, log_stds = torch.cat([chain[:, :1], deviations], 1), pad(log_stds, (0, 0, 0, 0, 1, 0))
        tokens = {"logprob": normal.logprob(deviations, log_stds).mean(1)}
        return tokens | ({"entropy": normal.entropy(log_stds).mean(1) * bool(self.noise_head)} if entropy else {})

    def _value(self, hidden: Tensor, summary: Tensor | None) -> Columns:
        """hidden: [decisions, steps, horizon, width]. A sampler has every step's, and a trainer the scored ones'."""
        if self.value_head is None:
            return {}
        read = hidden.mean(2) if summary is None else summary[:, None]
        return {"value": self.value_head(read.detach()).mean(1, True)}  # as in RLinf, its errors leave the flow alone


def _widen(x: Tensor) -> Tensor:
    return pad(x.float(), (0, FLOW_DIMS - x.shape[-1]))
