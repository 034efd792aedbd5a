"""Moving files to and from the device."""
