import re
import signal
import subprocess
import sys

import psutil
import pytest

import distops

TRAINING = """
    import os, sys, time, distops
    with distops.init(save_every=os.environ.get("EVERY"), keep=None, trackers=()) as run:
        state = run.restore({"step": 0})
        assert state["step"] == run.step
        for _ in run.steps(run.loader(range(999), batch_size=1, num_workers=1), until=10**6):
            print("at work as", os.getpid()) if run.step % 20 == 5 else None
            time.sleep(600 if run.step == 5 and "stall" in sys.argv else 0.01)
            if run.should_save and "forgetful" not in sys.argv:
                run.save({"step": run.step})
"""


def start(jobs, *arguments, ranks=1, flags=(), **options):
    job = jobs.launch("-n", ranks, *flags, jobs.script(TRAINING), *arguments, **options)
    job.wait_for_output("at work as", ranks)
    return job


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_signal_to_the_launcher_one_rank_or_everyone_saves_one_step(jobs, backend):
    last = 0
    for whom, signum in (
        ("launcher", signal.SIGTERM),
        ("rank", signal.SIGUSR1),
        ("all", signal.SIGTERM),
    ):
        job = start(jobs, ranks=2, flags=("--backend", backend, "--run-dir", "run"))
        rank = psutil.Process(int(re.search(r"\[rank 1\] at work as (\d+)", job.output)[1]))
        for process in {"launcher": [job.process], "rank": [rank], "all": job.processes()}[whom]:
            process.send_signal(signum)
        step = int(
            re.search(r"preempted: .* Step (\d+) is saved; resume", job.ends_with(75).output)[1]
        )
        assert distops.load(jobs.folder / "run", None) == {"step": step}
        assert step > last
        last = step


def test_ranks_agree_on_saving_by_time(jobs):
    job = start(jobs, ranks=2, flags=("--backend", "torch"), env={"EVERY": "0.3s"})
    job.wait_for_output("at work as", 16)
    assert "saved and stopped" in jobs.start("distops", "stop").ends_with(0).output
    assert 3 <= len(list(job.ends_with(75).run_dir.glob("checkpoints/*"))) < 100


def test_the_first_ctrl_c_saves_and_the_second_stops_at_once(jobs):
    job = start(jobs)
    for process in job.processes():  # Once for each is still the first.
        if process.ppid() != job.process.pid:
            process.send_signal(signal.SIGINT)
    job.ends_with(75)
    job = start(jobs, "stall")
    job.process.send_signal(signal.SIGINT)
    job.wait_for_output("Press Ctrl-C again")
    job.process.send_signal(signal.SIGINT)
    job.ends_with(130)


@pytest.mark.parametrize(
    ("how", "words"), [("forgetful", "nothing was saved"), ("stall", "within --preempt-grace")]
)
def test_without_a_save_the_code_is_the_signals_and_nothing_restarts(jobs, how, words):
    job = start(jobs, how, flags=("--preempt-grace", 2, "--max-restarts", 3))
    job.process.terminate()
    assert words in job.ends_with(143).verdict["message"]
    assert "restarting" not in job.output


def test_a_run_saves_on_a_signal_under_plain_python_too(jobs):
    job = jobs.start(sys.executable, "-u", jobs.script(TRAINING))
    job.wait_for_output("at work as")
    assert "run this there, and for a job that" in jobs.start("distops", "stop").ends_with(2).output
    job.process.terminate()
    assert job.code == 75
    assert distops.load(job.run_dir, None)["step"] > 5


def test_a_script_without_a_run_gets_the_signals_passed_on(jobs):
    script = jobs.script("""
        import signal, sys, time
        signal.signal(signal.SIGUSR1, lambda *_: print("got USR1"))
        signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.5), sys.exit(75)))
        print("ready")
        time.sleep(600)
    """)
    job = jobs.launch(
        "-n", 2, "--grace", 0, "--preempt-grace", 60, script, stdin=subprocess.DEVNULL
    )
    job.wait_for_output("ready", 2)
    job.process.send_signal(signal.SIGUSR1)
    job.wait_for_output("got USR1", 2)
    job.process.terminate()
    assert "The script has saved" in job.ends_with(75).output


def test_stop_now_ends_a_job_without_saving(jobs):
    job = start(jobs)
    assert "code 143" in jobs.start("distops", "stop", "--now").ends_with(0).output
    assert not (job.ends_with(143).run_dir / "checkpoints").exists()
    assert "is not running" in jobs.start("distops", "stop").ends_with(2).output


def test_forked_and_spawned_workers_outlast_a_signal_from_their_first_moment(jobs):
    script = jobs.script("""
        import os, signal, threading, distops
        def signal_itself():
            os.kill(os.getpid(), signal.SIGTERM)
        if __name__ == "__mp_main__":
            threading.Thread(target=threading.Event().wait, daemon=True).start()
            signal_itself()
        if __name__ == "__main__":
            os.register_at_fork(after_in_child=signal_itself)
            for method in ("spawn", "fork"):
                with distops.init("single", trackers=()) as run:
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    options = {"num_workers": 1, "multiprocessing_context": method}
                    assert len(list(run.loader(range(4), batch_size=1, **options))) == 4
                    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    """)
    jobs.launch(script).ends_with(0)
