"""The hardware: its health, its sensors, its console, and the operator's commands for it."""
