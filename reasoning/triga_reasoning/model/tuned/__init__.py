"""A language model's tuned path, which `policy.compile` switches on."""
