#!/bin/bash
# Starts a real Slurm of $NODES nodes in the current folder, and runs the command that it is given against it.
# Call it under: unshare --net --uts --pid --mount --fork --kill-child --mount-proc. Its end then ends everything.
set -eu
[ $$ = 1 ] || { echo "run this under unshare: it renames the host and adds links" >&2 && exit 2; }
hostname localhost
ip link set lo up
# Slurm resolves no address at all on a host that has only loopback.
ip link add train0 type veth peer name train1
ip address add 10.77.3.1/24 dev train0
ip link set train0 up
ip link set train1 up
mkdir spool
# A requeued job waits for cred_expire, which is two minutes by default.
export SLURM_CONF=$PWD/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/munge
AuthInfo=socket=$PWD/munge.socket,cred_expire=20
CredType=cred/munge
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SlurmdParameters=config_overrides
MessageTimeout=60
StateSaveLocation=$PWD/spool
SlurmdSpoolDir=$PWD/spool/%n
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/%n.pid
ReturnToService=2
SchedulerParameters=sched_interval=2
$(for n in $(seq "$NODES"); do echo "NodeName=n$n NodeHostname=localhost NodeAddr=10.77.3.1 Port=1700$n CPUs=2"; done)
PartitionName=all Nodes=ALL Default=YES State=UP
END
(umask 077 && head -c 128 /dev/urandom >munge.key)
munged --force --key-file "$PWD/munge.key" --socket "$PWD/munge.socket" --pid-file "$PWD/munge.pid" \
    --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
slurmctld -D >slurmctld.log 2>&1 &
for node in $(seq --format n%g "$NODES"); do
    slurmd -D -N $node >$node.log 2>&1 &
done
until [ "$(sinfo --noheader --states=idle --format=%D)" = "$NODES" ]; do sleep 0.2; done
"$@"
