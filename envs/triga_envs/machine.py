"""What this machine gives a process, and tying a process's life to its parent's."""

import ctypes
import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
STOP_SIGNALS = (
    signal.SIGINT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)
"""Those by which terminals and job schedulers ask a program to end."""
WHOLE_GPU = threading.RLock()
"""Held to capture a CUDA graph, and to wait for the whole GPU, which would break another thread's capture."""
GRAPHICS_DRIVER = (
    "Install the graphics part of NVIDIA's driver, libnvidia-gl; in a container, set NVIDIA_DRIVER_CAPABILITIES=all."
)


def cores() -> set[int]:
    """Return the affinity mask. Empty where the system has none."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def lower_priority() -> None:
    """Let the other threads on this one's core go first. Threads that it starts do the same."""
    if sys.platform == "linux":  # Elsewhere, the whole process would.
        os.nice(10)


@contextmanager
def on_one_core(core: int) -> Iterator[None]:
    """Keep this thread, and those that it starts, on one core."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def cpu_count() -> int:
    """Return the cores that this process may use, by its affinity mask and its cgroup's quota."""
    count = len(cores()) or os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroups 2 and 1
        with suppress(OSError, ValueError):  # no such cgroup, or a quota of "max"
            quota, period = (int(word) for file in files for word in Path("/sys/fs/cgroup", file).read_bytes().split())
            count = min(count, max(1, quota // period)) if quota > 0 else count
    return count


def host_bytes() -> int:
    """Return the memory that this process may use, by the machine's size and its cgroup's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):  # cgroups 2 and 1
        with suppress(OSError, ValueError):  # no such cgroup, or a limit of "max"
            limits.append(int(Path("/sys/fs/cgroup", file).read_bytes()))
    return min(limits)


def gpu_count() -> int:
    """Return the number of NVIDIA GPUs that this process may use, without loading CUDA."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0
    present = sum(line.startswith(b"GPU ") for line in listing.splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or not present:
        return present

    def exists(name: str) -> bool:
        return int(name) < present if name.isdecimal() else name.startswith(("GPU-", "MIG-"))

    return len(list(takewhile(exists, map(str.strip, visible.split(",")))))  # CUDA stops at the first that does not


def gpu_bytes() -> int:
    """Return the memory of this machine's smallest NVIDIA GPU, or 0 if none reports any."""
    if not gpu_count():
        return 0
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    mebibytes = subprocess.run(query, capture_output=True, timeout=60).stdout.split()
    return min((int(each) for each in mebibytes if each.isdigit()), default=0) * 2**20


def without_expandable_segments() -> dict[str, str]:
    """Return the variables that turn on torch's expandable segments, with those turned off."""
    given = {name: os.environ.get(name, "") for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")}
    turned_off = {name: re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", text) for name, text in given.items()}
    return {name: text for name, text in turned_off.items() if text != given[name]}


def cache_folder() -> Path:
    """Return the folder for what can be fetched or compiled again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "triga"


def uv() -> str | None:
    """Return the command for uv: the user's, or else the one that the installer keeps off the PATH."""
    own = cache_folder() / "uv/bin/uv"
    return "uv" if shutil.which("uv") else str(own) if own.exists() else None


def gpu_uuid() -> bytes | None:
    """Return the UUID of the first GPU that CUDA may use here, if any. This opens no context on it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
    failed = cuda.cuInit(0) or cuda.cuDeviceGet(ctypes.byref(device), 0) or cuda.cuDeviceGetUuid(uuid, device)
    return None if failed else uuid.raw


def return_freed_memory() -> None:
    """Call this after dropping something large. glibc would keep the holes, and the next scene would not fit in
    them."""
    gc.collect()
    getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)


def ignore_stop_signals() -> None:
    """Ignore the signals that ask a program to end.

    A job scheduler signals every process, but the parent still needs its helpers in order to save.
    """

    def restore() -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)

    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)  # SIG_IGN would pass on to the programs that a user's code starts.
        signal.siginterrupt(number, False)
    os.register_at_fork(after_in_child=restore)


def die_with_parent(by: int = signal.SIGKILL) -> None:
    """Have the kernel signal this process when the thread that started it ends."""
    _prctl(_PR_SET_PDEATHSIG, by)


@contextmanager
def adopting_orphans() -> Iterator[None]:
    """Adopt the descendants whose parents end, for as long as the body runs.

    Meanwhile, descendants whose parents end can be waited for. A container's first process may never do that.
    """
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield
    finally:
        _prctl(_PR_SET_CHILD_SUBREAPER, 0)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
