"""What the small policies share: a network of their own, under one of three heads."""
