"""What handles can do: questions about objects, tensors, weights and timing."""
