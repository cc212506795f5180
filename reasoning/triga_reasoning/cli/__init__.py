"""The commands `triga data`, `triga grade` and `triga from-verl`."""
