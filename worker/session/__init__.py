"""The process that serves one lease."""
