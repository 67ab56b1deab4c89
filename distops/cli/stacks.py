"""`distops stacks`"""

from distops.cli import parsing
from distops.launcher import control


def main(words: list[str]) -> int:
    parser = parsing.run_parser(
        "stacks",
        "Show where each rank of a live job is, and who waits for whom. The job goes on.",
        "runs/latest",
    )
    print(control.request(parser.parse_args(words).run, "stacks")[0])
    return 0
