"""What Triga chooses for a run as it goes. The user's settings stay as they were given."""

from dataclasses import dataclass, replace

from triga.config import Config, PlacementConfig


@dataclass(frozen=True)
class RunChoices:
    """The values that Triga has chosen for a run in place of its settings, such as smaller batches after a lack of
    memory.

    Each field is None where the settings hold as they are.
    """

    schedule_steps: int | None = None
    """The run's length when it began. The learning rate's schedule keeps to it, even if `run.steps` changes."""
    placement: PlacementConfig | None = None
    """What `placement=auto` chose."""
    microbatch_tokens: int | None = None
    gradient_checkpointing: bool | None = None
    """With `microbatch_tokens`, what the trainer fell back to after it ran out of memory."""
    batch_decisions: int | None = None
    """What the engine fell back to after it did."""

    def applied_to(self, config: Config) -> Config:
        """Return the settings that the workers run under."""
        optim, trainer = config.optim, config.trainer
        if self.schedule_steps and self.schedule_steps != config.run.steps:
            warmup_steps = optim.warmup_steps or int(optim.warmup_fraction * self.schedule_steps)
            decay_steps = optim.decay_steps or self.schedule_steps
            optim = replace(optim, warmup_steps=warmup_steps, warmup_fraction=0.0, decay_steps=decay_steps)
        if self.microbatch_tokens:
            trainer = replace(trainer, microbatch_tokens=self.microbatch_tokens)
        if self.gradient_checkpointing:
            trainer = replace(trainer, gradient_checkpointing=True)
        engine = replace(config.engine, batch_decisions=self.batch_decisions or config.engine.batch_decisions)
        placement = self.placement or config.placement
        return replace(config, optim=optim, trainer=trainer, engine=engine, placement=placement)
