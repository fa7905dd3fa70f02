#!/usr/bin/env bash
# Run a command with a private one-node Slurm on loopback, then take it down.
# Needs root, and Debian's slurmctld, slurmd, slurm-client and munge.
set -euo pipefail

for program in munged slurmctld slurmd sbatch; do
  command -v "$program" >/dev/null || {
    echo "No $program. Install it: apt-get install slurmctld slurmd slurm-client munge" >&2
    exit 1
  }
done

home=$(mktemp -d)
chmod 755 "$home"
export SLURM_CONF=$home/slurm.conf
daemons=()
stop() {
  timeout 10 scancel --user="$(id -un)" 2>/dev/null || true
  kill "${daemons[@]}" 2>/dev/null || true
  wait
  rm -rf "$home"
}
trap stop EXIT

mkdir "$home/state" "$home/spool"
(umask 077 && head -c 128 /dev/urandom >"$home/munge.key")
cat >"$SLURM_CONF" <<CONF
ClusterName=twinlens
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=$(id -un)
AuthInfo=socket=$home/munge.socket
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=node NodeAddr=127.0.0.1 NodeHostname=localhost CPUs=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=main Nodes=node Default=YES State=UP
PartitionName=urgent Nodes=node PriorityTier=2 State=UP
CONF

munged --foreground --force --key-file="$home/munge.key" --socket="$home/munge.socket" \
  --pid-file="$home/munged.pid" --seed-file="$home/munge.seed" >"$home/munged.log" 2>&1 &
daemons+=($!)
for _ in $(seq 50); do [ -S "$home/munge.socket" ] || sleep 0.1; done
slurmctld -D >"$home/slurmctld.log" 2>&1 &
daemons+=($!)
slurmd -D -N node >"$home/slurmd.log" 2>&1 &
daemons+=($!)

for _ in $(seq 30); do
  if [ "$(sinfo --noheader --format=%T 2>/dev/null)" = idle ]; then
    "$@"
    exit
  fi
  sleep 1
done
echo "Slurm did not start:" >&2
tail -n 20 "$home"/*.log >&2
exit 1
