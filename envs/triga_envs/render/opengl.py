"""Headless OpenGL for MuJoCo: one context a process, on the worker's own GPU or in software.

Import `mujoco` from here, and it loads no graphics library until a frame is wanted.
"""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from triga_envs import machine
from triga_envs.errors import UserError

_OSMESA = os.environ.get("MUJOCO_GL", "").strip().lower() == "osmesa"
os.environ["MUJOCO_GL"] = "disable"

import mujoco  # noqa: E402

_SOFTWARE = "`sudo apt install libegl1 libegl-mesa0 libopengl0 libgl1 libgl1-mesa-dri`"
_MOST_DEVICES = 128
_EGL_EXTENSIONS, _EGL_DEVICE_UUID, _EGL_CUDA_DEVICE = 0x3055, 0x335C, 0x323A


class Device(NamedTuple):
    """A device that EGL can draw on."""

    software: bool
    uuid: bytes | None = None
    cuda: int | None = None
    """Its number among the GPUs that CUDA may use here, as NVIDIA's driver gives it."""


class Renderer(NamedTuple):
    """This process's OpenGL context, and what draws for it."""

    name: str
    software: bool
    context: Any


def choose(devices: Sequence[Device], gpu: bytes | None) -> int:
    """Return the EGL device that is this GPU; without one, the software device.

    EGL does not number them as CUDA does.
    """
    if gpu is None:
        found = [n for n, device in enumerate(devices) if device.software]
        if not found:
            raise UserError(f"MuJoCo renders with EGL, and there is no driver for it. For Mesa's, run {_SOFTWARE}.")
    else:
        found = [n for n, device in enumerate(devices) if device.uuid == gpu]
        found = found or [n for n, device in enumerate(devices) if device.cuda == 0]
        if not found:
            raise UserError(
                f"MuJoCo renders with EGL, which does not list this worker's GPU. {machine.GRAPHICS_DRIVER} "
                f"Or render in software: run {_SOFTWARE}, and set env.device=cpu."
            )
    return found[0]


def devices() -> list[Device]:
    """List the devices that can render, in EGL's order."""
    try:
        egl = ctypes.CDLL("libEGL.so.1")
    except OSError:
        return []
    pointer, number = ctypes.c_void_p, ctypes.c_int
    egl.eglGetProcAddress.restype = pointer

    def call(name: bytes, result: Any, *args: Any) -> Any:
        address = egl.eglGetProcAddress(name)
        return ctypes.CFUNCTYPE(result, *map(type, args))(address)(*args) if address else None

    def at(value: Any) -> Any:
        return pointer(ctypes.addressof(value))

    handles, count, found = (pointer * _MOST_DEVICES)(), number(), []
    call(b"eglQueryDevicesEXT", number, number(len(handles)), at(handles), at(count))
    for handle in map(pointer, handles[: count.value]):
        offers = call(b"eglQueryDeviceStringEXT", ctypes.c_char_p, handle, number(_EGL_EXTENSIONS)) or b""
        uuid, size, cuda = ctypes.create_string_buffer(16), number(), ctypes.c_ssize_t()
        has_uuid = b"EGL_EXT_device_persistent_id" in offers and call(
            b"eglQueryDeviceBinaryEXT", number, handle, number(_EGL_DEVICE_UUID), number(16), at(uuid), at(size)
        )
        has_cuda = b"EGL_NV_device_cuda" in offers and call(
            b"eglQueryDeviceAttribEXT", number, handle, number(_EGL_CUDA_DEVICE), at(cuda)
        )
        software = b"EGL_MESA_device_software" in offers
        found.append(Device(software, uuid.raw if has_uuid else None, cuda.value if has_cuda else None))
    return found


def select() -> None:
    """Set the variables by which MuJoCo's own renderers find their device."""
    os.environ["MUJOCO_GL"] = os.environ["PYOPENGL_PLATFORM"] = "osmesa" if _OSMESA else "egl"
    if not _OSMESA and ((gpu := machine.gpu_uuid()) or "MUJOCO_EGL_DEVICE_ID" not in os.environ):
        os.environ["MUJOCO_EGL_DEVICE_ID"] = str(choose(devices(), gpu))
        with suppress(Exception):  # which opening a context will meet again
            import_module("mujoco.egl.egl_ext").eglQueryDevicesEXT.__defaults__ = (_MOST_DEVICES,)  # in place of 10


@cache
def connect() -> Renderer:
    select()
    backend = f"mujoco.{os.environ['MUJOCO_GL']}"
    try:
        context = import_module(backend).GLContext(1, 1)
        context.make_current()
        from OpenGL import GL

        name = GL.glGetString(GL.GL_RENDERER).decode()
    except Exception as error:  # PyOpenGL fails in many ways when a library is missing
        fix = "`sudo apt install libosmesa6`, or unset MUJOCO_GL" if _OSMESA else _SOFTWARE
        reason = " ".join(str(error).split())
        raise UserError(f"{backend} could not open a renderer ({reason}). For a software one, run {fix}.") from None
    return Renderer(name, "llvmpipe" in name or "softpipe" in name, context)


class FrameRenderer:
    """A model's meshes and textures, loaded into the renderer, for square frames of up to `largest` pixels a side."""

    def __init__(self, model: Any, largest: int) -> None:
        connect()
        model.vis.global_.offwidth = model.vis.global_.offheight = largest
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)

    def paint(self, scene: Any, side: int) -> np.ndarray:
        """Render one camera as [side, side, 3] uint8, with the bottom row first."""
        viewport, frame = mujoco.MjrRect(0, 0, side, side), np.empty((side, side, 3), dtype=np.uint8)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(viewport, scene, self._context)
        mujoco.mjr_readPixels(frame, None, viewport, self._context)
        return frame


class Camera:
    """A view of a MuJoCo scene.

    Aiming it takes microseconds, and keeps all that a `FrameRenderer` needs to draw that moment later.
    """

    def __init__(self, model: Any, name: str) -> None:
        self.scene, self.options = mujoco.MjvScene(model, maxgeom=1000), mujoco.MjvOption()
        self._view = mujoco.MjvCamera()
        self._view.type, self._view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, model.camera(name).id

    def aim(self, model: Any, data: Any) -> None:
        mujoco.mjv_updateScene(model, data, self.options, None, self._view, mujoco.mjtCatBit.mjCAT_ALL, self.scene)
