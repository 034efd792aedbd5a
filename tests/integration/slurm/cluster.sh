#!/bin/bash
# A Slurm cluster of one node in the current folder, and then the given command. Run it in namespaces of its own.
set -euo pipefail
export PATH="$PATH:/usr/sbin:/sbin" SLURM_CONF="$PWD/slurm.conf"
ip link set lo up
ip address add 192.0.2.1/32 dev lo # name look-ups give nothing on a host that has only 127.0.0.1
mount -t tmpfs none /sys/fs/cgroup
mount -t tmpfs -o mode=755 none /run
mkdir /run/munge state spool
(umask 077 && head -c 128 /dev/urandom > /run/munge/key)
munged --force --key-file /run/munge/key --log-file "$PWD/munged.log" --seed-file "$PWD/munged.seed"
echo CgroupPlugin=cgroup/v1 > cgroup.conf # which, unlike v2, starts without systemd
cat > slurm.conf <<END
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldLogFile=$PWD/slurmctld.log
SlurmdLogFile=$PWD/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
NodeName=node NodeAddr=127.0.0.1 CPUs=4
PartitionName=main Nodes=node Default=YES State=UP
END
slurmctld
slurmd -N node
"$@"
