"""An engine that says what a test has written down, and the batch that an environment makes of that."""

import asyncio

import torch

from triga import builders
from triga.builders import EnvResources
from triga.policy import Decisions
from triga.ragged import Ragged
from triga.rollout.collector import Collector
from triga.rollout.live_episodes import Acting
from triga.rollout.schedule import training_episodes


class Script:
    """`reply` gives the text that follows a prompt, with its stop token."""

    def __init__(self, tokenizer, reply):
        self.tokenizer, self.reply = tokenizer, reply

    async def act(self, obs, keys, temperature, options):
        rows = [self.tokenizer.encode(self.reply(self.tokenizer.decode(prompt))) for prompt in obs["prompt"].tuples()]
        ids = Ragged.of(torch.tensor([token for row in rows for token in row]), torch.tensor([*map(len, rows)]))
        return Decisions(ids, obs | {"completion": ids}, ids.lengths, {"logprob": torch.zeros(len(ids.values))})


def in_turn(*turns):
    replies = iter(turns)
    return lambda prompt: next(replies)


def play(config, reply, episodes=1, slots=None):
    """Return the batch of some training episodes, and the text of each of its prompts."""

    async def run():
        count = slots or episodes
        env = await builders.env(config).start(EnvResources(count))
        try:
            collector = Collector(env, Script(env._tokenizer, reply), range(count), count)
            rows = training_episodes(env.spec, 0, config.rollout.group_size, torch.arange(episodes), shuffle=False)
            batch = await collector.run(rows, Acting(1.0))
        finally:
            await env.close()
        return batch, list(map(env._tokenizer.decode, batch.inputs["prompt"].tuples()))

    return asyncio.run(run())
