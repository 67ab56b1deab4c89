"""`distops launch`"""

import argparse
import os
import shlex
import signal
import sys

from distops.cli import parsing, torchrun_flags
from distops.cli.torchrun_flags import add_flag
from distops.core import events
from distops.core.errors import DistopsError
from distops.core.rundir import RunDir, shown
from distops.core.secrets import redact_command
from distops.launcher import devices
from distops.launcher.job import LOOPBACK, STOP_SIGNALS, Job, check, count_ranks
from distops.launcher.plan import make_plan
from distops.launcher.ports import Port
from distops.launcher.supervisor import launch


def main(words: list[str]) -> int:
    arguments = make_parser().parse_args(words)
    torchrun_flags.refuse_limited_flags(arguments)
    job = _make_job(arguments)
    check(job, may_share_gpus=arguments.oversubscribe)
    if arguments.dry_run:
        _print_plan(job)
        return 0
    os._exit(launch(job))  # Nothing is buffered, and unloading Python would add to every launch.


def make_parser() -> argparse.ArgumentParser:
    parser = parsing.Parser(
        "distops launch",
        "Start a job's ranks, log each of them, and end them all when one fails. Takes torchrun's "
        "flags, in both spellings and with PET_* variables as defaults.",
        "distops launch -n 4 train.py --lr 3e-4",
    )
    parser.usage = "distops launch [flags] script.py [arguments]"
    switch = {"action": "store_true"}
    time = {"type": parsing.seconds, "metavar": "TIME"}
    for names, options, text in (
        ("-n --nproc-per-node", {"default": "1", "metavar": "N"}, "a number, auto, cpu or gpu"),
        ("-m --module", switch, "run a module, as `python -m` does"),
        ("--no-python", switch, "run any executable"),
        ("--backend", {"choices": ("torch", "jax")}, "jax: set up jax.distributed.initialize()"),
        ("--run-dir", {"metavar": "DIR"}, "for logs and verdicts; an existing one is resumed"),
        (
            "--console-ranks --local-ranks-filter",
            {"type": parsing.rank_list, "metavar": "RANKS"},
            "whose output is shown: all (the default), none, or a list such as 0,2-3",
        ),
        (
            "--grace --shutdown-timeout",
            {**time, "default": _default_grace()},
            "from SIGTERM to SIGKILL (default: 2s)",
        ),
        ("--max-restarts", {"type": _count, "default": 0, "metavar": "N"}, "after a failure"),
        (
            "--preload",
            {"type": _modules, "default": (), "metavar": "MODULES"},
            "import these once, such as torch,transformers, and fork the ranks",
        ),
        ("--preempt-grace", time, "how long the job has to save when told to stop (default: 2m)"),
        ("--hang-timeout", time, "end or restart a job that makes no progress for this long"),
        ("--hang-warning", {**time, "default": "5m"}, "report who waits for whom (default: 5m)"),
        (
            "--startup-timeout",
            time,
            "both of these, during start-up and compilation (default: 30m)",
        ),
        ("--oversubscribe", switch, "allow more ranks than GPUs"),
        ("--dry-run", switch, "print the plan and start nothing"),
        ("--master-addr", {"metavar": "HOST"}, "of the rendezvous (default: loopback)"),
        ("--master-port", {"type": _port, "metavar": "PORT"}, "default: a free one"),
        ("--standalone", switch, "use a free port on loopback, whatever PET_MASTER_* say"),
        ("--role", {"default": "default"}, "the ranks' ROLE_NAME"),
        ("--rdzv-id", {"metavar": "ID"}, "the ranks' TORCHELASTIC_RUN_ID"),
        (
            "--signals-to-handle",
            {"type": _signals, "metavar": "NAMES", "default": STOP_SIGNALS},
            "more signals that are passed on and stop the job",
        ),
    ):
        add_flag(parser, *names.split(), **options, help=text)
    torchrun_flags.add_limited_flags(parser)
    # One remainder, since argparse would drop a `--` that follows a positional of its own.
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _make_job(arguments: argparse.Namespace) -> Job:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command:
        raise DistopsError("nothing to run: name a script, as in `distops launch -n 2 train.py`.")
    if arguments.module and arguments.no_python:
        raise DistopsError("-m and --no-python exclude each other: leave one out.")
    if arguments.backend not in (None, "torch", "jax"):
        raise DistopsError(f"PET_BACKEND={arguments.backend!r} is unknown: use torch or jax.")
    for name in ("master_addr", "master_port") if arguments.standalone else ():
        if str(getattr(arguments, name)) == os.environ.get(f"PET_{name.upper()}"):
            setattr(arguments, name, None)  # Kubeflow sets them in every pod.
    is_jax_on_cpu = arguments.backend == "jax" and os.environ.get("JAX_PLATFORMS") == "cpu"
    gpus = 0 if is_jax_on_cpu else devices.count_gpus(os.environ)
    return Job(
        program=command[0],
        arguments=tuple(command[1:]),
        mode="module" if arguments.module else "executable" if arguments.no_python else "script",
        python=os.environ.get("PYTHON_EXEC") or sys.executable,
        backend=arguments.backend,
        ranks=count_ranks(arguments.nproc_per_node, gpus=gpus, cpus=devices.count_cpus()),
        gpus=gpus,
        master_addr=(arguments.master_addr or LOOPBACK).strip("[]"),
        master_port=arguments.master_port,
        role=arguments.role,
        run_id=arguments.rdzv_id or os.urandom(8).hex(),
        run_dir=arguments.run_dir,
        grace_s=arguments.grace,
        preempt_grace_s=arguments.preempt_grace,
        max_restarts=arguments.max_restarts,
        preload=arguments.preload,
        hang_warning_s=arguments.hang_warning or None,
        hang_timeout_s=arguments.hang_timeout or None,
        startup_timeout_s=arguments.startup_timeout,
        console_ranks=arguments.console_ranks,
        stop_signals=arguments.signals_to_handle,
    )


def _print_plan(job: Job) -> None:
    run_dir = RunDir.choose(job.run_dir, job.program)
    port = Port(job.master_addr, job.master_port).number
    plans = make_plan(job, run_dir, os.environ, port=port, attempt=events.next_attempt(run_dir))
    shared = [pair for pair in plans[0].variables.items() if pair in plans[-1].variables.items()]
    print(f"run directory: {shown(run_dir.path)}\nevery rank:")
    for name, value in shared:
        print(f"  {name}={shlex.quote(value)}")
    for plan in plans:
        print(f"rank {plan.rank}: {shlex.join(redact_command(plan.command))}")
        for name, value in plan.variables.items():
            if (name, value) not in shared:
                print(f"  {name}={shlex.quote(value)}")


def _default_grace() -> str:
    return os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "2")


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0")
    return int(text)


def _modules(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _port(text: str) -> int | None:
    if not (text.isdecimal() and int(text) < 65_536):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text) or None


def _signals(text: str) -> tuple[signal.Signals, ...]:
    names = [name.strip().upper() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP", "SIGCHLD"):
            raise argparse.ArgumentTypeError(f"{name!r} is not a signal that can be passed on")
    return (*STOP_SIGNALS, *(signal.Signals[name] for name in names))
