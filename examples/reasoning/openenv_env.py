"""An OpenEnv server as a `TextEnv`. It needs `pip install openenv`, and a server that allows many sessions at once.

    triga train text_grpo policy.path=Qwen/Qwen3-0.6B env.id=examples/reasoning/openenv_env.py:Session \
        env.kwargs.url=http://127.0.0.1:8000

`reads` and `writes` name the text's field in that server's observations and actions.
"""

from openenv.core.generic_client import GenericEnvClient


class Session:
    def __init__(self, url, reads="prompt", writes="message"):
        self.client, self.reads, self.writes = GenericEnvClient(base_url=url), reads, writes

    async def reset(self, task):
        result = await self.client.reset(seed=task["seed"])
        self.connection = self.client._ws
        return result.observation[self.reads]

    async def step(self, reply):
        result = await self.client.step({self.writes: reply})
        if self.client._ws is not self.connection:  # The client reconnects in silence, to a session that was not reset.
            raise ConnectionError("the server has lost this episode's session.")
        return result.observation[self.reads], result.reward or 0.0, result.done

    async def close(self):
        await self.client.close()
