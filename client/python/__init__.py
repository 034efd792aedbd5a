"""Running the host's own Python on a worker. `program.py` says how it works."""
