"""Problems from a user's files, from a hub, or generated.

`sources` finds the files that a setting names, `files` reads their rows, and `rows` makes a `Problem` of each.
"""

from triga_reasoning.data.answers import answer_text
from triga_reasoning.data.config import DataConfig
from triga_reasoning.data.problem import Problem

__all__ = ["DataConfig", "Problem", "answer_text"]
