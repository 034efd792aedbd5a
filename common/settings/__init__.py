"""Which tracker to use, and with which token."""
