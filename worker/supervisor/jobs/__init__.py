"""Submitted jobs, from their inputs to the delivery of their results."""
