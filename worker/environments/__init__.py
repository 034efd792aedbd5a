"""Environments: the Python packages that a lease asks for.

Each is built once, by `build.py`, and is then shared and never changed; `store.py` keeps them. A lease gets a small
virtual environment of its own, from `activate.py`, which has the shared packages on its path. Whatever the lease
installs goes there, and is deleted with it.

The supervisor runs those two as programs of the lease. So they have the session's user and its limits, and end with it.
"""
