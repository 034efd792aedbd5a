"""deploy/slurm on real Slurm, in network, mount and process namespaces of its own."""

import sys
from pathlib import Path

import pytest

from lab import need_namespace, program

HERE = Path(__file__).parent


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_on_a_cluster_of_one_node(lab):
    for name in "munged", "slurmctld", "slurmd", "sbatch":
        program(name)
    for kind in "net", "mount", "pid":
        need_namespace(kind)
    namespaces = "unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"
    scenario = sys.executable, "-m", "pytest", HERE / "in_cluster.py", "--basetemp", lab.folder / "in", "--timeout=500"
    path = f"{Path(sys.executable).parent}:{lab.environment()['PATH']}"
    cluster = lab.spawn(*namespaces, "bash", HERE / "cluster.sh", *scenario, env={"PATH": path})
    assert cluster.wait() == 0, cluster.out + cluster.err
