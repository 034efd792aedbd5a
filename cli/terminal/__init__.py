"""Tables, and this process's standard streams."""
