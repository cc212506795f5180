"""A language model as a policy: loading it, sampling from it, scoring with it and exporting it."""
