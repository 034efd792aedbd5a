"""Those who are attached to a lease, and their connections."""
