"""`report.html`: how a run went, in one file that needs no network and runs no script."""
