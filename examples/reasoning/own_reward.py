"""A reward to copy. Use it with reward.function=examples/reasoning/own_reward.py:reward"""

from typing import Any

from triga_reasoning.grader import grade


def reward(data_source: str, solution_str: str, ground_truth: str, extra_info: dict[str, Any]) -> float:
    """1 for a correct answer, and up to 0.1 for a completion that uses few letters: more maths, less prose."""
    letters = sum(map(str.isalpha, solution_str)) / max(1, len(solution_str))
    return grade(solution_str, ground_truth).correct + 0.1 * (1 - letters)
