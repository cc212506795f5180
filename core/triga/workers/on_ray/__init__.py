"""The runtime for more than one device: a Ray actor for each worker, and weight sync between them."""
