"""What a worker keeps on its disk."""
