"""Listening, dialling and the connections built on them."""
