"""A process that does algebra. Its standard input is a connection to the pool."""

import resource
import sys
from multiprocessing.connection import Connection

import psutil

from triga_envs.machine import die_with_parent, ignore_stop_signals
from triga_reasoning.grader.algebra import proves
from triga_reasoning.grader.equality import equal


def main(memory_mb: int) -> None:
    die_with_parent()
    ignore_stop_signals()
    equal("\\sin^2 x", "1-\\cos^2 x", proves)  # the first answer would pay for SymPy's lazy imports
    limit = psutil.Process().memory_info().vms + memory_mb * 2**20
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if ceiling == resource.RLIM_INFINITY or limit < ceiling:
        resource.setrlimit(resource.RLIMIT_AS, (limit, ceiling))
    pool = Connection(sys.stdin.fileno())
    try:
        pool.send("ready")
        while True:
            answer, gold = pool.recv()
            pool.send(equal(answer, gold, proves))
    except Exception:  # the pool is gone, or counts this exit as the answer's fault
        sys.exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]))
