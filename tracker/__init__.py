"""The tracker, which matches requests to workers. Started by `fleetrpc tracker`; nothing in here is public."""
