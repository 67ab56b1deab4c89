"""What a kill costs, and what distops costs a healthy job, beside torchrun with async DCP."""

import os
import signal
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from report import compare, in_turns, limit

WORKER = Path(__file__).with_name("recovery_worker.py")
OURS = ["distops", "launch", "-n", "2", "--max-restarts", "99", "--hang-timeout", "60"]
LAUNCHERS = {
    "preload": ([*OURS, "--preload", "torch"], "distops"),
    "spawn": (OURS, "distops"),
    "torchrun": (
        [
            "torchrun",
            "--standalone",
            "--nproc-per-node=2",
            "--max-restarts=99",
            "--monitor-interval=0.01",
        ],
        "dcp",
    ),
    "bare": (["torchrun", "--standalone", "--nproc-per-node=2"], "bare"),
}
# Without this, torchrun's ranks cannot meet again after a restart.
os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"


class Job:
    """Its last rank notes each finished step: the number, the time and its pid."""

    def __init__(self, folder, process):
        self._notes, self._process = folder / "steps", process

    def steps(self):
        lines = self._notes.read_text().split("\n")[:-1] if self._notes.exists() else []
        return [(int(step), float(at), int(pid)) for step, at, pid in map(str.split, lines)]

    def await_steps(self, count, *, other_than=None):
        """Those of the current process, once it has made so many."""
        while self._process.poll() is None:
            steps = self.steps()
            current = [step for step in steps if step[2] == steps[-1][2] != other_than]
            if len(current) >= count:
                return current
            time.sleep(0.05)
        raise SystemExit(f"{self._process.args[0]} has ended too soon")

    def kill_a_rank(self):
        """The seconds until the next finished step."""
        pid, killed_at = self.steps()[-1][2], time.monotonic()
        os.kill(pid, signal.SIGKILL)
        return self.await_steps(1, other_than=pid)[0][1] - killed_at


@contextmanager
def running(name, save_every):
    launcher, style = LAUNCHERS[name]
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        process = subprocess.Popen([*launcher, WORKER, style, str(save_every)], cwd=folder, **quiet)
        try:
            yield Job(Path(folder), process)
        finally:
            process.terminate()
            process.wait()


def step_ms(name):
    with running(name, 100) as job:
        time.sleep(15)
        steps = job.await_steps(320)
    return 1000 * (steps[319][1] - steps[19][1]) / 300


def recovery_s(name):
    with running(name, 10) as job:
        return [job.await_steps(25) and job.kill_a_rank() for _ in range(2)]


def under_fire(name, step_s):
    """With a kill every 15 s: the share of time in steps that stay."""
    with running(name, 10) as job:
        first, start, _ = job.await_steps(20)[-1]
        for turn in range(4):
            time.sleep(max(start + 15 * turn + 1 - time.monotonic(), 1))
            job.kill_a_rank()
        time.sleep(max(start + 60 - time.monotonic(), 0))
        last, end, _ = job.steps()[-1]
    return 100 * (last - first) * step_s / (end - start)


if __name__ == "__main__":
    ours, bare = in_turns(step_ms, "preload", "bare", rounds=9)
    compare("a step", ours, bare, peer="in a bare loop", unit="ms")
    limit(
        "slower by",
        [100 * (statistics.median(ours) / statistics.median(bare) - 1)],
        unit="%",
        at_most=1,
    )
    names = ("preload", "spawn", "torchrun")
    *own, theirs = (
        [s for pair in each for s in pair] for each in in_turns(recovery_s, *names, rounds=8)
    )
    for name, samples, target in zip(names, own, (10, 1), strict=False):
        compare(
            f"kill to next step, {name}", samples, theirs, peer="torchrun", unit="s", target=target
        )
    step_s = statistics.median(bare) / 1000
    shares = in_turns(lambda name: under_fire(name, step_s), *names, rounds=3)
    for name, kept in zip(names, shares, strict=True):
        limit(
            f"time not in kept steps, {name}",
            [100 - share for share in kept],
            unit="%",
            at_most=10 if name == "preload" else None,
        )
