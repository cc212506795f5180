"""Advantages and losses as pure functions, and the named algorithms that compose them."""
