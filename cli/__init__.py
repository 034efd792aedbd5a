"""The `fleetrpc` command. Nothing in here is public."""
