"""Flags that several commands share, and config files, which set the same things."""
