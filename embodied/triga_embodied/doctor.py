"""`triga doctor`: try each part of this machine that a run needs, and name the command that mends a broken one."""

import asyncio
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from triga_embodied import toolchain
from triga_envs import End, RunError, Simulator, Starts, UserError, gymnasium, machine
from triga_envs.adapters import behavior, libero, maniskill, metaworld
from triga_envs.adapters.maniskill.physx import NoPhysX
from triga_envs.errors import MissingAssets, pip_install, suggest
from triga_envs.host.channel import Channel, unnamed_file
from triga_envs.host.child import ProcessOptions, interpreter
from triga_envs.host.process_env import ProcessEnv
from triga_envs.host.rules import Rules

_INSTALL = "`bash requirements/install.sh embodied`"
_MEASURED_S = 0.5
_GPU_SLOTS = 16
_BENCHMARKED = "arithmetic_grpo_smollm"


class _Absent(Exception):
    """A part that is not there, and that a run can do without."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser("doctor", help="check this machine's drivers and simulators")
    parser.add_argument("names", nargs="*", metavar="SIMULATOR", help="check only these")
    parser.add_argument("--benchmark", action="store_true", help="check and time RECIPE [key=value ...], compiled")
    parser.add_argument(
        "--python", metavar="PATH", help="check the simulators of this interpreter, as env.python would"
    )
    parser.set_defaults(run=doctor)


def doctor(names: list[str], python: str | None, benchmark: bool = False) -> None:
    if benchmark:
        _benchmark(names, python)
        return
    python, gpu = python and interpreter(python), machine.gpu_count() > 0
    simulators = {
        "maniskill": ("mani_skill", partial(maniskill.make, "PushCube-v1", pixels=True)),
        "libero": ("libero", partial(libero.make, "libero_spatial/0", settle_steps=0)),
        "metaworld": ("metaworld", partial(metaworld.make, "reach-v3", pixels=True)),
        "gymnasium": ("gymnasium", partial(gymnasium.make, "MountainCarContinuous-v0")),
        "behavior": ("omnigibson", partial(behavior.make, "turning_on_radio")),
    }
    if unknown := [name for name in names if name not in simulators]:
        raise UserError(f"there is no simulator {unknown[0]}. {suggest(unknown[0], simulators)}")
    checks: dict[str, Callable[[], str]] = {"driver": _driver, "shared memory": _shared_memory, "videos": _videos}
    checks |= {} if names else {"back ends": _back_ends}
    checks |= {name: partial(_simulator, *simulators[name], python, gpu) for name in names or simulators}
    checks |= {"GPU physics": _gpu_physics} if gpu and not python and "maniskill" in checks else {}
    broken = []
    for name, check in checks.items():
        try:
            verdict, text = "ok", check()
        except (_Absent, MissingAssets) as absent:
            verdict, text = "absent", str(absent)
        except (UserError, RunError) as error:
            verdict, text = "BROKEN", str(error)
            broken.append(name)
        print(f"{verdict:<8}{name:<15}{text}", flush=True)
    if broken:
        raise RunError(f"to mend {', '.join(broken)}, see above.")


def _benchmark(arguments: list[str], python: str | None) -> None:
    if python:
        raise UserError(f"--benchmark takes a recipe's own settings. In place of --python, give env.python={python}.")
    from triga.cli.benchmark import benchmark

    names_recipe = bool(arguments) and "=" not in arguments[0]
    recipe, *overrides = arguments if names_recipe else [_BENCHMARKED, *arguments]
    benchmark(recipe, overrides)


def _driver() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    reinstall = "Reinstall NVIDIA's driver, as with `sudo ubuntu-drivers install`, and reboot."
    try:
        listed = subprocess.run(query, capture_output=True, encoding="utf-8", timeout=60)
    except FileNotFoundError:
        raise _Absent(
            f"No NVIDIA driver, so all runs on {machine.cpu_count()} CPU cores. With a GPU, run "
            "`sudo ubuntu-drivers install`, or start the container with `--gpus all`."
        ) from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UserError(f"nvidia-smi does not answer: {error}. {reinstall}") from None
    if listed.returncode:
        raise UserError(f"nvidia-smi says: {' '.join((listed.stdout + listed.stderr).split())} {reinstall}")
    if not machine.gpu_count():
        raise _Absent("No GPU is visible, so all runs on the CPU. To use them, run `unset CUDA_VISIBLE_DEVICES`.")
    import torch

    name, _, version = listed.stdout.splitlines()[0].rpartition(", ")
    if not torch.cuda.is_available():
        raise UserError(
            f"torch {torch.__version__} cannot use the {name} under driver {version}. "
            f"Remove .venv, and run {_INSTALL} to get a build for that driver."
        )
    return f"{torch.cuda.device_count()} x {name}, driver {version}, torch {torch.__version__}"


def _shared_memory() -> str:
    """Check the shared memory.

    Simulators need an unnamed file. Ray and NCCL need /dev/shm, which containers keep small.
    """
    try:
        channel = Channel(unnamed_file())
        channel.read(channel.write(np.ones(2**24, dtype=np.uint8)))
        channel.close()
    except OSError as error:
        raise UserError(f"16 MB cannot be shared: {error}. Run `ulimit -f unlimited`, or free some memory.") from None
    free = shutil.disk_usage("/dev/shm").free if os.access("/dev/shm", os.W_OK) else 0
    if free < 2**30:
        raise _Absent(
            f"Enough for one device, but /dev/shm has {free >> 20} MB free, too little for Ray and NCCL. "
            "Start the container with `--shm-size=16g`, or run `sudo mount -o remount,size=16G /dev/shm`."
        )
    return f"{free / 2**30:.1f} GB free in /dev/shm"


def _back_ends() -> str:
    installed = toolchain.installed()
    if not installed:
        raise _Absent("Language models run on engine=hf. For vLLM and Megatron: `bash requirements/install.sh reason`.")
    if missing := list(toolchain.missing(installed)):
        raise UserError(" ".join(missing))
    versions = ", ".join(f"{name} {version}" for name, version in installed.items())
    return " ".join([f"{versions}.", *toolchain.limitations(installed)])


def _gpu_physics() -> str:
    """Step a task on ManiSkill's GPU back end, which fetches PhysX's library if need be."""
    if not importlib.util.find_spec("mani_skill"):
        raise _Absent(f"Run {_INSTALL}.")

    async def step() -> None:
        env = await maniskill.start_batched("PushCube-v1", Rules(), _GPU_SLOTS, grouped=False)
        try:
            await env.step(np.arange(_GPU_SLOTS), np.zeros((_GPU_SLOTS, 1, *env.spec.action_shape), dtype=np.float32))
        finally:
            await env.close()

    try:
        asyncio.run(step())
    except NoPhysX as error:
        raise _Absent(f"{error} Until then, ManiSkill simulates on the CPU.") from None
    return f"PhysX stepped {_GPU_SLOTS} ManiSkill environments on the GPU"


def _videos() -> str:
    if missing := [name for name in ("imageio_ffmpeg", "PIL") if not importlib.util.find_spec(name)]:
        raise _Absent(f"{missing[0]} is not installed. Run {_INSTALL}.")
    import imageio_ffmpeg

    try:
        return f"ffmpeg {imageio_ffmpeg.get_ffmpeg_version()}"
    except (RuntimeError, OSError, subprocess.SubprocessError) as error:
        raise UserError(f"{error} Run `sudo apt install ffmpeg`.") from None


def _simulator(module: str, make: Callable[[], Simulator], python: str | None, gpu: bool) -> str:
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({module!r}))"
    if subprocess.run([python or sys.executable, "-c", probe], cwd="/").returncode:
        if module == "omnigibson":
            raise _Absent(f"{behavior.INSTALL} Check that with `triga doctor behavior --python PATH`.")
        packages = libero.PACKAGES if module == "libero" else module
        raise _Absent(f"Run {pip_install(python, packages) if python else _INSTALL}.")
    return asyncio.run(_measure(make, python, gpu and module != "gymnasium"))


async def _measure(make: Callable[[], Simulator], python: str | None, gpu: bool) -> str:
    env = await ProcessEnv.start(make, Rules(), 1, 1, ProcessOptions(python, gpu))
    try:
        slot = np.zeros(1, dtype=np.int64)
        still = np.zeros((1, 1, *env.spec.action_shape), dtype=np.float32)
        obs = await env.reset(slot, Starts(slot, slot, {}))
        await env.step(slot, still)  # The first step may compile a controller or a shader, and is not timed.
        started, steps = time.perf_counter(), 0
        while time.perf_counter() - started < _MEASURED_S:
            step, steps = await env.step(slot, still), steps + 1
            if step.end[0] != End.OPEN:
                break
        rate = steps / (time.perf_counter() - started)
    finally:
        await env.close()
    about = dict(env.spec.about)
    renderer, _ = about.pop("renderer", "its own renderer"), about.pop("backend", None)
    installed = ", ".join(f"{name} {version}" for name, version in about.items())
    if not (frames := [np.asarray(obs[key]) for key in obs if key.endswith("image")]):
        return f"{rate:,.0f} steps a second, from state ({installed})"
    if any(frame.min() == frame.max() for frame in frames):
        raise RunError(f"{renderer} drew a blank frame. {machine.GRAPHICS_DRIVER}")
    drawn = f"{len(frames)} x {frames[0].shape[1]} px by {renderer} on the {'GPU' if gpu else 'CPU'}"
    return f"{rate:.3g} steps a second, each with {drawn} ({installed})"
