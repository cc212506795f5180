"""Environments: the protocol that the runner drives, and the simulators behind it. Needs NumPy alone."""

from triga_envs.errors import RunError, UserError
from triga_envs.protocol import End, Env, Packed, Spec, Starts, Step
from triga_envs.simulator import Outcome, Simulator

__all__ = ["End", "Env", "Outcome", "Packed", "RunError", "Simulator", "Spec", "Starts", "Step", "UserError"]
