"""Harnesses to copy, which know only the OpenAI client. They play the game of word_game.py.

triga train examples/reasoning/word_game.yaml env=agent env.id=examples/reasoning/word_game_agent.py:play
"""

from openai import AsyncOpenAI
from word_game import WordGame

CLIENT = AsyncOpenAI(api_key="each episode has its own")  # Making one takes a while, so the episodes share it.


async def play(task, endpoint, blank=False):
    """Each call extends the last, so the whole episode is trained on as one sequence."""
    client, game = CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key), WordGame(blank)
    messages = game.reset(task)
    for _ in range(2):
        reply = (await client.chat.completions.create(model=endpoint.model, messages=messages)).choices[0].message
        hint, reward, done = game.step(reply.content)
        if done:
            break
        messages += [reply, {"role": "user", "content": hint}]
    return reward


async def play_with_short_memory(task, endpoint, blank=False):
    """The second call forgets the first guess, and so is a sequence of its own. Both get the episode's reward."""
    client, game = CLIENT.with_options(base_url=endpoint.base_url, api_key=endpoint.api_key), WordGame(blank)
    system, opening = game.reset(task)
    question = opening["content"]
    for _ in range(2):
        messages = [system, {"role": "user", "content": question}]
        reply = (await client.chat.completions.create(model=endpoint.model, messages=messages)).choices[0].message
        hint, reward, done = game.step(reply.content)
        if done:
            break
        question = f"{opening['content']} {hint}"
    return reward
