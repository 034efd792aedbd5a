"""The rules of a lease, with no I/O, and what feeds them."""
