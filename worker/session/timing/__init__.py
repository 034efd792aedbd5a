"""Timing functions on the device. `measuring` chooses among the three clocks."""
