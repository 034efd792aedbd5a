"""Running several workers on one host."""
