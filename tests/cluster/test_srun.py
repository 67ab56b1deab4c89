"""The script API under a real Slurm: one node, in a network namespace that has only loopback."""

import os
import pty
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from jobs import WORKERS, Jobs, wait_for

pytestmark = pytest.mark.cluster

PROGRAMS = ("munged", "slurmctld", "slurmd", "srun", "unshare", "nsenter", "ip")
CONFIG = """
    ClusterName=test
    SlurmctldHost=localhost(127.0.0.1)
    SlurmUser=root
    AuthInfo=socket={folder}/munge.sock
    StateSaveLocation={folder}/state
    SlurmdSpoolDir={folder}/spool
    SlurmctldPidFile={folder}/slurmctld.pid
    SlurmdPidFile={folder}/slurmd.pid
    ProctrackType=proctrack/linuxproc
    TaskPlugin=task/none
    MpiDefault=none
    MailProg=/bin/true
    ReturnToService=2
    KillWait=5
    SlurmdParameters=config_overrides
    NodeName=n1 NodeAddr=127.0.0.1 CPUs=4
    PartitionName=p Nodes=ALL Default=YES State=UP
"""
# Slurm resolves no address while 127.0.0.1 is the only one.
NETWORK = "hostname localhost && ip link set lo up && ip address add 127.0.0.2/8 dev lo"
WHO = """
    import distops
    place = distops.world()
    print(f"<{place.rank}/{place.size} {place.local_rank}/{place.local_size} {place.nodes}>")
"""


@pytest.fixture(scope="module")
def slurm():
    """The words that run a command on the cluster's machine."""
    if (
        not all(map(shutil.which, PROGRAMS))
        or subprocess.run(["unshare", "-nu", "true"]).returncode
    ):
        pytest.skip("needs Slurm, munge, and the right to make namespaces")
    with tempfile.TemporaryDirectory() as name:  # pytest's own are too long for a socket.
        folder, servers = Path(name), Jobs(Path(name))
        config = folder / servers.script(CONFIG.format(folder=folder), "slurm.conf")
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        try:
            host = servers.start("unshare", "-nu", "sh", "-c", f"{NETWORK} && echo up && sleep 900")
            host.wait_for_output("up\n")
            enter = ("nsenter", "-n", "-u", "-t", host.process.pid, "env", f"SLURM_CONF={config}")
            files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed", "log")]
            servers.start(*enter, "munged", "-F", "-f", f"--socket={folder}/munge.sock", *files)
            wait_for((folder / "munge.sock").exists, 20)
            servers.start(*enter, "slurmctld", "-D", "-c")
            servers.start(*enter, "slurmd", "-D", "-N", "n1")
            sinfo = [*map(str, enter), "sinfo", "-h", "-o", "%t"]
            wait_for(lambda: subprocess.run(sinfo, capture_output=True).stdout == b"idle\n", 40)
            yield enter
        finally:
            servers.end_leftovers()


def output_of(job):
    assert job.code == 0, job.output
    wait_for(lambda: not job.processes(), 10)
    return job.output


def places(output):
    return sorted(re.findall(r"<(.*?)>", output))


@pytest.mark.parametrize("flags", [(), ("--mpi=pmi2",)])
def test_each_task_knows_its_place(jobs, slurm, flags):
    job = jobs.start(*slurm, "srun", "-n", 2, *flags, sys.executable, jobs.script(WHO))
    assert places(output_of(job)) == ["0/2 0/2 1", "1/2 1/2 1"]


@pytest.mark.parametrize(
    ("step", "expected"),
    [("", ["0/1 0/1 1"]), ("srun --overlap -n 2", ["0/2 0/2 1", "1/2 1/2 1"])],
)
def test_an_interactive_shell_is_no_rank_but_its_steps_are(jobs, slurm, step, expected):
    line = f"[ $SLURM_PROCID != 0 ] || {step} {sys.executable} {jobs.script(WHO)} >>seen"
    keyboard, terminal = pty.openpty()
    with open(keyboard), open(terminal):
        shell = ("srun", "-n", 2, "--pty", "sh", "-c", line)
        output_of(jobs.start(*slurm, *shell, stdin=terminal, stdout=terminal))
    assert places((jobs.folder / "seen").read_text()) == expected


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_init_joins_the_tasks(jobs, slurm, framework):
    output_of(jobs.start(*slurm, "srun", "-n", 2, sys.executable, WORKERS / "joins.py", framework))
    results = [(jobs.folder / f"result-{rank}").read_text().split() for rank in range(2)]
    assert results[0][2] == results[1][2]  # One run directory.


def test_teardown_ends_its_step_and_spares_the_allocation(jobs, slurm):
    script = jobs.script("""
        import subprocess, time, distops
        if distops.world().rank == 1:
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            distops.teardown("bad shard", code=9)
        time.sleep(600)
    """)
    line = f"srun {sys.executable} {script} || srun -n 1 echo the next step ran"
    output = output_of(jobs.start(*slurm, "salloc", "-n", 2, "sh", "-c", line))
    assert "rank 1 on localhost ends the job: bad shard" in output
    assert "the next step ran" in output
