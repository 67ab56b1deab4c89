"""The environment variables through which a launcher tells its ranks about their job."""

ATTEMPT = "DISTOPS_ATTEMPT"
BACKEND = "DISTOPS_BACKEND"
RUN_DIR = "DISTOPS_RUN_DIR"
STDERR_PIPE = "DISTOPS_STDERR_PIPE"
TERMINAL = "DISTOPS_TERMINAL"  # Set where the launcher's console is one.
SUPERVISOR = "DISTOPS_SUPERVISOR"
