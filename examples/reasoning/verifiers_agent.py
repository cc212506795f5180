"""A task of verifiers 0.4 as a harness. It needs `pip install verifiers 'renderers<0.5'`.

    triga train text_grpo policy.path=Qwen/Qwen3-0.6B env=agent env.id=examples/reasoning/verifiers_agent.py:run

Put a task of your own in place of `Reverse`. verifiers' `null` harness only chats. One that runs the model's code needs
a sandbox as its runtime, and Triga provides none.
"""

import random

import verifiers.v1 as vf


class ReverseData(vf.TaskData):
    answer: str


class Reverse(vf.Task[ReverseData]):
    @vf.reward
    async def right_letters(self, trace: vf.Trace) -> float:
        return sum(map(str.__eq__, trace.last_reply.strip(), self.data.answer)) / len(self.data.answer)


async def run(task, endpoint):
    word = "".join(random.Random(task["seed"]).choices("abcdefgh", k=4))
    # The endpoint's secret is in its URL, so this names a variable that holds none of your own keys.
    client = {"type": "eval", "base_url": endpoint.base_url, "api_key_var": "NO_KEY_IS_NEEDED"}
    config = vf.AgentConfig(model=endpoint.model, client=client, harness={"id": "null"}, runtime={"type": "subprocess"})
    trace = await vf.make_agent(config).run(Reverse(ReverseData(prompt=f"Write {word} backwards.", answer=word[::-1])))
    if not trace.ok:
        raise RuntimeError(trace.errors)
    return trace.reward
