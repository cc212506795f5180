"""Drawing a `SplitModel`. Each mesh and texture is in the renderer once, for as long as any scene uses it."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from triga_envs import machine
from triga_envs.adapters.libero import models
from triga_envs.render import opengl
from triga_envs.render.opengl import mujoco

opengl.connect()  # PyOpenGL chooses its platform as it is imported.
from OpenGL import GL  # noqa: E402

_CELL = 0.02
"""At `coarse` detail, a mesh's vertices within cubes of this many metres become one."""
_FEWEST_CELLS = 3
"""A thin mesh has smaller cells, so that it is this many across in each direction and keeps its volume."""


class _Uploaded:
    """The OpenGL name of a mesh's display list or of a texture, which is deleted with this object."""

    def __init__(self, name: int, delete: Callable[[int], None]) -> None:
        self.name = name
        weakref.finalize(self, delete, name).atexit = False


_uploaded: weakref.WeakValueDictionary[tuple[str, bool], _Uploaded] = weakref.WeakValueDictionary()
"""By the asset's XML, and whether it is coarse."""


class Painter(opengl.FrameRenderer):
    """A renderer of a scene's stand-ins, each of which is pointed at the real asset."""

    def __init__(self, scene: models.SplitModel, largest: int, *, coarse: bool) -> None:
        model = scene.model
        if not model.light_castshadow.any():
            model.vis.quality.shadowsize = 0  # An unused shadow map would take 64 MB.
        super().__init__(model, largest)
        context, known = self._context, len(_uploaded)
        self._assets = []
        # Freeing a context deletes the textures that it names, so it first gets its stand-ins back.
        weakref.finalize(self, _restore_textures, context, context.texture.copy()).atexit = False
        for index in _textures_in_use(model):
            self._assets.append(self._texture(scene.textures[index]))
            context.texture[index] = self._assets[-1].name
        for index, xml in scene.meshes.items():
            self._assets.append(self._mesh(xml, coarse))
            GL.glNewList(context.baseMesh + 2 * index, GL.GL_COMPILE)
            GL.glCallList(self._assets[-1].name)
            GL.glEndList()
        if len(_uploaded) > known:
            machine.return_freed_memory()

    def _texture(self, xml: str) -> _Uploaded:
        if texture := _uploaded.get((xml, False)):
            return texture
        texture = _uploaded[xml, False] = _Uploaded(GL.glGenTextures(1), lambda name: GL.glDeleteTextures([name]))
        names = self._context.texture
        own, names[0] = names[0], texture.name
        mujoco.mjr_uploadTexture(models.compiled(xml), self._context, 0)
        names[0] = own
        return texture

    def _mesh(self, xml: str, coarse: bool) -> _Uploaded:
        if mesh := _uploaded.get((xml, coarse)):
            return mesh
        model = models.compiled(xml)
        if coarse:
            _coarsen(model)
        # MuJoCo clears two lists for a mesh, and fills the second only if it has a convex hull.
        mesh = _uploaded[xml, coarse] = _Uploaded(GL.glGenLists(2), lambda name: GL.glDeleteLists(name, 1))
        own, self._context.baseMesh = self._context.baseMesh, mesh.name
        mujoco.mjr_uploadMesh(model, self._context, 0)
        self._context.baseMesh = own
        return mesh


def _restore_textures(context: Any, names: np.ndarray) -> None:
    context.texture[:] = names


def _textures_in_use(model: Any) -> list[int]:
    materials = np.concatenate([model.geom_matid, model.site_matid])
    on_materials = model.mat_texid[materials[materials >= 0]].ravel()
    skies = np.flatnonzero(model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX)
    return np.union1d(on_materials[on_materials >= 0], skies).tolist()


def _coarsen(model: Any) -> None:
    """Merge the vertices of a model's only mesh that share a cell, and drop the faces that collapse or coincide."""
    vertices = model.mesh_vert
    low, sides = vertices.min(0), np.ptp(vertices, axis=0) + 1e-6
    counts = np.maximum(np.ceil(sides / _CELL), _FEWEST_CELLS).astype(np.int64)
    cells = np.minimum((vertices - low) / sides * counts, counts - 1).astype(np.int64)
    _, cluster, members = np.unique(np.ravel_multi_index(cells.T, counts), return_inverse=True, return_counts=True)
    centres = np.stack([np.bincount(cluster, coordinate) / members for coordinate in vertices.T], 1)
    vertices[:] = centres[cluster]

    corners = cluster[model.mesh_face]
    whole = np.flatnonzero((corners != np.roll(corners, 1, axis=1)).all(1))
    lowest_first = (corners[whole].argmin(1)[:, None] + np.arange(3)) % 3  # which keeps the side that a face shows
    kept = whole[np.unique(np.take_along_axis(corners[whole], lowest_first, 1), axis=0, return_index=True)[1]]
    for table in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
        table[: len(kept)] = table[kept]
    model.mesh_facenum[0] = len(kept)
