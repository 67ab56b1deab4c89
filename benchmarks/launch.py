"""Start-up, memory and teardown beside torchrun, in turns."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from report import compare, in_turns, limit

WORKER = Path(__file__).with_name("launch_worker.py")
OURS = ["distops", "launch", "-n", "4"]
# A static rendezvous and a short poll are torchrun's fastest settings.
THEIRS = [
    "torchrun",
    "--nproc-per-node",
    "4",
    "--master-port",
    "29517",
    "--monitor-interval",
    "0.01",
]
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def empty_job_s(launcher, folder):
    (folder / "empty.py").touch()
    start = time.perf_counter()
    subprocess.run([*launcher, "empty.py"], cwd=folder, check=True, **QUIET)
    return time.perf_counter() - start


def failing_job(launcher, folder, framework, fault):
    """The resident MB of the launcher's own processes, and seconds from the fault to the end."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    job = subprocess.Popen([*launcher, WORKER, framework, fault], cwd=folder, **QUIET)
    while len(ready := list(folder.glob("ready-*"))) < 4:
        if job.poll() is not None:
            raise SystemExit(f"{launcher[0]} ended before its ranks were ready")
        time.sleep(0.05)
    ranks = {int(path.name.removeprefix("ready-")) for path in ready}
    top = psutil.Process(job.pid)
    everyone = [top, *top.children(recursive=True)]
    megabytes = sum(p.memory_info().rss for p in everyone if p.pid not in ranks) / 1e6
    (folder / "fail").touch()
    job.wait()
    while any(process.is_running() for process in everyone):
        time.sleep(0.002)
    return megabytes, time.monotonic() - float((folder / "failed-at").read_text())


def import_ms():
    code = "import time; t = time.perf_counter(); import distops; print(time.perf_counter() - t)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", code]))


def main(folder):
    ours, theirs = in_turns(lambda launcher: empty_job_s(launcher, folder), OURS, THEIRS)
    compare("4 empty ranks", ours, theirs, peer="torchrun", unit="s", target=10)
    ours, theirs = in_turns(
        lambda launcher: failing_job(launcher, folder, "torch", "raise"), OURS, THEIRS
    )
    for column, (what, unit, target) in enumerate(
        [("launcher memory", "MB", 5), ("exception to nothing left", "s", 3)]
    ):
        samples = [[row[column] for row in rows] for rows in (ours, theirs)]
        compare(what, *samples, peer="torchrun", unit=unit, target=target)
    for fault in ("raise", "kill", "leave"):
        times = [
            failing_job([*OURS, "--backend", "jax"], folder, "jax", fault)[1] for _ in range(3)
        ]
        limit(f"JAX, {fault} to nothing left", times, unit="s", at_most=3)
    limit("import distops", [import_ms() for _ in range(5)], unit="ms", at_most=30)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
