"""The process that loads user code once, and forks a session process ahead of each lease."""
