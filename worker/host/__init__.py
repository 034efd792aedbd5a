"""What the machine is and how it is doing: its CPUs, GPUs, sensors and disk."""
