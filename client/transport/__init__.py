"""The connections to a tracker and to a worker, and the thread that keeps them alive."""
