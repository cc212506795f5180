"""Triga: one runner for the reinforcement learning of robot policies and language models.

Importing this package loads no torch, so that the command answers at once.
"""

from triga_envs import RunError, UserError

__all__ = ["RunError", "UserError"]
