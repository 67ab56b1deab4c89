"""`distops stacks`"""

from distops.cli import parsing
from distops.launcher import control


def main(words: list[str]) -> int:
    parser = parsing.Parser(
        "distops stacks",
        "Show where each rank of a live job is, and who waits for whom. The job goes on.",
        "distops stacks runs/latest",
    )
    parser.add_argument("run", nargs="?", default="runs/latest", help="the run directory")
    print(control.request(parser.parse_args(words).run, "stacks")[0])
    return 0
