"""Fanning work over every matching device."""
