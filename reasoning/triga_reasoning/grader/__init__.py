"""An exact grader for maths. It never evaluates model text as code, and only its workers import SymPy."""

from triga_reasoning.grader.extraction import final_answer
from triga_reasoning.grader.verdicts import Grader, Verdict, grade

__all__ = ["Grader", "Verdict", "final_answer", "grade"]
