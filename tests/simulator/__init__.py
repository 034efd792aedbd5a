"""A whole fleet in one thread, on a virtual clock, with one seed behind every choice.

The tracker, the workers' supervisors and the clients' leasing are the product's own code, down to HTTP and SQLite.
`stand_ins.py` lists all that is replaced: the clocks and threads (`world.py`), the links (`network.py`), the disks'
faults (`disks.py`), and the processes that a supervisor starts (`boards.py`).

`scenario.py` sets a fleet up and lets `users.py` and `faults.py` loose on it. `truth.py` notes what really happens,
`checks.py` holds each moment against the product's promises, and `audit.py` does that for the history at the end.
"""
