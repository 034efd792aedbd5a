"""Submitted jobs: stored here, and run by workers."""
