"""Placing workers on devices, and running them there."""
