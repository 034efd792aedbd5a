"""The WebSockets of fleetrpc's own workers and clients, and the relay between them."""
