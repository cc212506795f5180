"""The training loop, and what it does with its workers: collecting, evaluating and saving."""
