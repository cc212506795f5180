"""Placing workers on devices, estimating their memory, and finding or starting Ray."""
