"""The tracker: a scheduler and the doors onto it. Started by `fleetrpc tracker`; nothing in here is public."""
