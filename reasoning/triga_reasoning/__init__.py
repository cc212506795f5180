"""Language models on problems with checkable answers, and their recipes."""
