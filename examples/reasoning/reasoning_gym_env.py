"""Any of reasoning-gym's generators as a `TextEnv`. It needs `pip install reasoning-gym`.

    triga train text_grpo policy.path=Qwen/Qwen3-0.6B env.id=examples/reasoning/reasoning_gym_env.py:Puzzle \
        env.kwargs.name=leg_counting

Some of them, such as countdown, n_queens and spiral_matrix, run the model's answer as Python to score it. Triga has no
sandbox, so train on those only in a container that has nothing to lose.
"""

import reasoning_gym
from reasoning_gym.utils import extract_answer


class Puzzle:
    def __init__(self, name, **options):
        self.name, self.options = name, options

    def reset(self, task):
        self.puzzles = reasoning_gym.create_dataset(self.name, size=1, seed=task["seed"], **self.options)
        self.entry = self.puzzles[0]
        return f"{self.entry['question']}\nPut your final answer between <answer> and </answer>."

    def step(self, reply):
        return "", self.puzzles.score_answer(extract_answer(reply), self.entry), True
