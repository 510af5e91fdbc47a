"""The on-disk format, as docs/format.md defines it: files, commits, entries and the states array."""
