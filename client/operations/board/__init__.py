"""The device's ports, its console and its power switch."""
