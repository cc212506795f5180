"""Any of reasoning-gym's generators as a `TextEnv`. It needs `pip install reasoning-gym`.

    triga train text_grpo policy.path=Qwen/Qwen3-0.6B env.id=examples/reasoning/reasoning_gym_env.py:Puzzle \
        env.kwargs.name=leg_counting

Triga has no sandbox, so those that run the model's answer as Python need env.kwargs.run_answers=true.
"""

import reasoning_gym
from reasoning_gym.utils import extract_answer

# As of reasoning-gym 0.1.25. A composite may hold any of the others.
RUN_ANSWERS = {
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),  # with eval
    *("countdown", "puzzle24", "polynomial_multiplication", "simple_integration", "intermediate_integration"),  # SymPy
    "composite",
}


class Puzzle:
    def __init__(self, name, run_answers=False, **options):
        if name in RUN_ANSWERS and not run_answers:
            raise ValueError(f"{name} may run the model's answer. In a sandbox, set env.kwargs.run_answers=true.")
        self.name, self.options = name, options

    def reset(self, task):
        self.puzzles = reasoning_gym.create_dataset(self.name, size=1, seed=task["seed"], **self.options)
        self.entry = self.puzzles[0]
        return f"{self.entry['question']}\nPut your final answer between <answer> and </answer>."

    def step(self, reply):
        return "", self.puzzles.score_answer(extract_answer(reply), self.entry), True
