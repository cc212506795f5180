"""Running simulators behind the `Env` protocol: child processes, shared memory, restarts and videos."""
