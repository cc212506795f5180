"""Reading published checkpoints: their files, sizes, tensors and statistics."""
