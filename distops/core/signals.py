"""The signals on which the launcher, a run and its loader workers have to agree."""

import signal

# These ask a job to save and stop.
PREEMPTIONS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
