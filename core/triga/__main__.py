from triga.cli import command

raise SystemExit(command())
