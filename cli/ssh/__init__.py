"""Serves the SSH protocol on this host, over the streams of a held lease."""
