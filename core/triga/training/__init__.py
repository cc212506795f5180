"""Trainers turn batches into weights."""
