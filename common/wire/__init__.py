"""Encodings and messages. No I/O."""
