"""The small policies, which train from scratch."""
