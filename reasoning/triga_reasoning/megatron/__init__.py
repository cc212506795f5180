"""`trainer=megatron`: megatron-core, with Hugging Face weights in and out."""
