"""Moving files between folders that do not trust each other's names."""
