"""The base of the files in which a checkpoint says how it reads a robot. It imports no torch."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from triga_embodied.vla.checkpoints.statistics import Statistics
from triga_envs import UserError
from triga_envs.adapters.cameras import by_name, in_reading_order, is_on_wrist

Json = dict[str, Any]


class ConventionFiles(ABC):
    """A checkpoint's own record of its cameras, its scaling and its sampling, such as LeRobot's and GR00T's have."""

    @property
    @abstractmethod
    def denoise_steps(self) -> int: ...

    @abstractmethod
    def camera_names(self) -> list[str]:
        """Return the cameras that the network reads, in its order, under the names that its data set gave them."""

    @abstractmethod
    def conventions(self) -> Json:
        """Return the `policy.*` settings that give its authors' actions, but for the cameras."""

    @abstractmethod
    def statistics(self) -> Statistics: ...

    def match_cameras(self, offered: Sequence[str]) -> dict[str, str | None]:
        """Give each of the `camera_names` one of an environment's cameras, or None if those run out.

        The main camera is matched first, and then the wrists', which are known by their names. With
        `offered` = [image, wrist_image]:

        [wrist, top]                 -> wrist: wrist_image, top: image
        [camera1, camera2, camera3]  -> camera1: image, camera2: wrist_image, camera3: None
        """
        names = self.camera_names()
        roles = by_name(names, None)
        if all(map(is_on_wrist, names)):
            offered = offered[1:] or offered
        matched = dict(zip(in_reading_order(roles.values()), offered, strict=False))
        return {name: matched.get(roles[name]) for name in names}


@contextmanager
def reporting_damage(folder: Path) -> Iterator[None]:
    """Turn a missing key or a value of the wrong kind into a message."""
    try:
        yield
    except UserError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError, SafetensorError) as error:
        fault = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"the files in {folder} are damaged: {fault}.") from None
