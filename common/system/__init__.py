"""Programs, processes and their output on this machine."""
