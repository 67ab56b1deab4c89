"""The environment variables through which a launcher tells its ranks about their job."""

ATTEMPT = "DISTOPS_ATTEMPT"
BACKEND = "DISTOPS_BACKEND"
FORK_SERVER = "DISTOPS_FORK_SERVER"
RUN_DIR = "DISTOPS_RUN_DIR"
STDERR_PIPE = "DISTOPS_STDERR_PIPE"
SUPERVISOR_PID = "DISTOPS_SUPERVISOR_PID"
TERMINAL = "DISTOPS_TERMINAL"  # Set where the launcher's console is one.
SUPERVISOR = "DISTOPS_SUPERVISOR"
TOKEN = "DISTOPS_TOKEN"  # The secret of the link between nodes. Ranks do not get it.
