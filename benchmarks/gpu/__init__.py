"""Triga against stock code on one GPU, with full-size models of random weights. Run `bash benchmarks/run.sh gpu`.

`table` lists the rows and their targets, and `workload` gives the inputs that both sides of a row get.
The `ours_` modules run in Triga's venv, and the `stock_` modules in .venv-peers.
"""
