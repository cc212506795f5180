"""Robot policies and their recipes."""
