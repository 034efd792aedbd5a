"""Running programs on the device."""
