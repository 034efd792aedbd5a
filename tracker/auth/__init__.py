"""Tokens, roles and certificates."""
