"""From a request to a lease."""
