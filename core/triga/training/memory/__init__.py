"""Fitting a trainer into its GPU: the start-up trial, the frozen layers' cache, and offloading."""
