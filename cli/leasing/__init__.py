"""How commands get a device, and how a script under `fleetrpc lease` shares one."""
