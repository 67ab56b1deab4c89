"""Saving and loading GPT-2 small with Adam on 2 ranks, beside DCP and Orbax, in turns.

Set TMPDIR to choose the disk.
"""

import subprocess
import tempfile
from pathlib import Path

import report  # noqa: F401 (it sets up the environment)

HERE = Path(__file__).parent

for backend, *arguments in (("torch", "ddp"), ("torch", "fsdp"), ("torch", "small"), ("jax",)):
    with tempfile.TemporaryDirectory() as scratch:
        worker = HERE / f"checkpoint_{backend}.py"
        launch = ["distops", "launch", "-n", "2", "--backend", backend, "--console-ranks", "0"]
        subprocess.run([*launch, worker, *arguments], cwd=scratch, check=True)
