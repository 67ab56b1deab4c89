"""What every process shares: errors, ranks, the run directory, logs, the probe, teardown."""
