"""What the tracker knows of workers and their leases, and the rules for both. No I/O."""
