import re

import pytest
from jobs import ROOT

import distops


@pytest.mark.parametrize(("example", "backend"), [("gpt2_ddp", "torch"), ("gpt_jax", "jax")])
def test_the_example_learns_shows_a_verdict_and_runs_to_its_end(jobs, example, backend):
    script = ROOT / "examples" / f"{example}.py"
    job = jobs.launch("-n", 2, "--backend", backend, script, "--fail-at", 45).ends_with(1)
    losses = [float(loss) for loss in re.findall(r"loss[ =](\d\S*)", job.output)]
    assert losses[-1] < losses[0] - 0.2
    assert (job.verdict["rank"], job.verdict["step"]) == (1, 45)
    whole = jobs.launch("-n", 2, "--backend", backend, script, "--steps", 2).ends_with(0)
    assert any(name.startswith("weights/") for name in distops.read_metrics(whole.run_dir))
    assert (whole.run_dir / "checkpoints/step-00000002/manifest.json").exists()


def test_the_local_recipe_runs(jobs):
    job = jobs.start(ROOT / "launch/local.sh", jobs.script("print('hi')"), env={"RANKS": "2"})
    assert job.ends_with(0).output.count("hi") == 1
    assert "hi" in job.log(1)
