"""Compiling a scene in parts, so that scenes share them.

Nearly all of a compiled scene is textures, and meshes that are only drawn. Here each of those is a model of its own,
and the scene holds a tiny stand-in for it. The physics are the same. Every compiled model is kept on disk.
"""

import hashlib
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from triga_envs import machine
from triga_envs.render.opengl import mujoco

_STAND_IN_MESH = {
    "vertex": "0 0 0  0.01 0 0  0 0.01 0  0 0 0.01",
    "face": "0 2 1  0 1 3  0 3 2  1 2 3",
    "texcoord": "0 0  1 0  0 1  1 1",
}
_STAND_IN_TEXTURE = {"builtin": "flat", "width": "1", "height": "1"}


class SplitModel(NamedTuple):
    """A scene's model, and the XML of the one-asset model that each of its stand-ins stands for, by id."""

    model: Any
    meshes: dict[int, str]
    textures: dict[int, str]


class _MeshOutline(NamedTuple):
    """What the compiler gives a geom of this mesh. It moves the geom's frame to the mesh's principal axes."""

    pos: np.ndarray
    quat: np.ndarray
    size: np.ndarray
    radius: float
    has_texcoords: bool


def compiled(xml: str) -> Any:
    """Return the model of this XML, from the cache folder unless it or a file that it names has changed."""
    named = [Path(element.attrib["file"]) for element in ElementTree.fromstring(xml).iterfind(".//*[@file]")]
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in named]
    key = hashlib.sha256(repr((mujoco.__version__, xml, stamps)).encode()).hexdigest()
    kept = machine.cache_folder() / "scenes" / f"{key}.mjb"
    if kept.exists():
        with suppress(ValueError):  # A damaged file is replaced.
            return mujoco.MjModel.from_binary_path(str(kept))
    model = mujoco.MjModel.from_xml_string(xml)
    _keep(model, kept)
    return model


def _keep(model: Any, file: Path) -> None:
    """Write a model whole or not at all. A cache that cannot be written only costs time."""
    contents = np.empty(mujoco.mj_sizeModel(model), dtype=np.uint8)
    mujoco.mj_saveModel(model, None, contents)
    partial = file.with_suffix(f".{os.getpid()}.partial")
    with suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(contents.data)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def split(xml: str) -> SplitModel:
    """Compile a robosuite scene, with stand-ins for its textures and for the meshes that no physics depend on."""
    scene = ElementTree.fromstring(xml)
    physical = {geom.get("mesh") for geom in scene.iter("geom") if not _is_only_drawn(geom)}
    meshes, textures = {}, {}
    for index, mesh in enumerate(scene.iterfind("asset/mesh")):
        if mesh.get("name") not in physical:
            meshes[index] = _alone(mesh, '<geom type="mesh" mesh="asset" contype="0" conaffinity="0"/>')
            mesh.attrib = {"name": mesh.attrib["name"], **_STAND_IN_MESH}
    for index, texture in enumerate(scene.iterfind("asset/texture")):
        textures[index] = _alone(texture)
        texture.attrib = {key: texture.attrib[key] for key in ("name", "type") if key in texture.attrib}
        texture.attrib |= _STAND_IN_TEXTURE

    model = compiled(ElementTree.tostring(scene, encoding="unicode"))
    for index, mesh_xml in meshes.items():
        _give_outline(model, index, _outline(mesh_xml))
    mujoco.mj_setConst(model, mujoco.MjData(model))  # The scene's extent sets its cameras' clipping planes.
    return SplitModel(model, meshes, textures)


def _is_only_drawn(geom: ElementTree.Element) -> bool:
    """Return whether a geom has neither contacts nor mass. robosuite takes mass from group 0 alone."""
    return geom.get("contype") == geom.get("conaffinity") == "0" and geom.get("group", "0") != "0"


def _alone(asset: ElementTree.Element, body: str = "") -> str:
    """Return the XML of a model with only this asset. It is the same for every scene, whatever they call the asset."""
    renamed = ElementTree.Element(asset.tag, dict(sorted((asset.attrib | {"name": "asset"}).items())))
    return f"<mujoco><asset>{ElementTree.tostring(renamed, 'unicode')}</asset><worldbody>{body}</worldbody></mujoco>"


@cache
def _outline(mesh_xml: str) -> _MeshOutline:
    model = compiled(mesh_xml)
    frame = model.geom_pos[0].copy(), model.geom_quat[0].copy(), model.geom_size[0].copy()
    return _MeshOutline(*frame, model.geom_rbound[0], model.mesh_texcoordadr[0] >= 0)


def _give_outline(model: Any, mesh: int, real: _MeshOutline) -> None:
    """Have the geoms of a stand-in lie where, and be as large as, those of the real mesh would."""
    undo_pos, undo_quat, shift_pos, shift_quat = np.empty(3), np.empty(4), np.empty(3), np.empty(4)
    mujoco.mju_negPose(undo_pos, undo_quat, model.mesh_pos[mesh], model.mesh_quat[mesh])
    mujoco.mju_mulPose(shift_pos, shift_quat, undo_pos, undo_quat, real.pos, real.quat)
    for geom in np.flatnonzero((model.geom_type == mujoco.mjtGeom.mjGEOM_MESH) & (model.geom_dataid == mesh)):
        pos, quat = model.geom_pos[geom], model.geom_quat[geom]
        mujoco.mju_mulPose(pos, quat, pos.copy(), quat.copy(), shift_pos, shift_quat)
        model.geom_size[geom], model.geom_rbound[geom], model.geom_sameframe[geom] = real.size, real.radius, 0
    if not real.has_texcoords:
        model.mesh_texcoordadr[mesh] = -1
