"""Bringing up the workers of a whole lab over SSH."""
