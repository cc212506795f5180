"""Episodes as H.264 files that show the instruction and the outcome. Only writing one needs more than NumPy."""

import math
import subprocess
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from triga_envs.errors import UserError

_ENCODING_S = 300
_WIDTH = 256
"""The least width of a video, in pixels. Narrower frames are enlarged, to leave room for the text."""
_FONT, _LINE, _MARGIN = 13, 16, 6
_GREY, _GREEN, _RED = (32, 32, 32), (16, 120, 48), (168, 32, 32)


def side_by_side(obs: Mapping[str, Any], upside_down: bool = False) -> np.ndarray:
    """Return an observation's frames as one upright picture. Lower ones are filled out with black."""
    frames = [np.asarray(frame) for key, frame in obs.items() if key.endswith("image")]
    if not frames:
        raise UserError("env.video=policy shows the policy's cameras, and it has none.")
    frames = [frame[::-1, ::-1] for frame in frames] if upside_down else frames
    height = max(map(len, frames))
    return np.hstack([np.pad(frame, ((0, height - len(frame)), (0, 0), (0, 0))) for frame in frames])


@dataclass
class Video:
    """One episode's frames, on their way into a video file."""

    path: str
    """Where the video is written, without its suffix."""
    caption: str
    fps: float
    frames: list[tuple[np.ndarray, int, bool]] = field(default_factory=list)

    def add(self, frame: np.ndarray, step: int, success: bool) -> None:
        self.frames.append((np.array(frame), step, success))

    def write(self) -> None:
        """Encode the video.

        The caption stands above each frame, and the step and the outcome below. The last frame is held a second.
        """
        try:
            import imageio_ffmpeg
            from PIL import Image, ImageDraw, ImageFont
        except ImportError as error:
            raise UserError(f"{error}. Run `bash requirements/install.sh embodied`.") from None
        height, width, _ = self.frames[0][0].shape
        scale = math.ceil(_WIDTH / width)
        height, width = height * scale, width * scale
        font = ImageFont.load_default(_FONT)
        lines = textwrap.wrap(self.caption, (width - 2 * _MARGIN) * 2 // (_FONT + 1), max_lines=6)
        top, bottom = len(lines) * _LINE + 2 * _MARGIN, _LINE + 2 * _MARGIN
        size = (width + width % 2, top + height + height % 2 + bottom)  # H.264 needs even sides

        Path(self.path).parent.mkdir(parents=True, exist_ok=True)
        source = f"-f rawvideo -pix_fmt rgb24 -s {size[0]}x{size[1]} -r {self.fps:.02f} -i -"
        options = f"-y -v error {source} -vcodec libx264 -pix_fmt yuv420p -crf 25".split()
        # imageio's own writer runs Python between fork and exec, where freeing a library's threads hangs for ever.
        command = [imageio_ffmpeg.get_ffmpeg_exe(), *options, f"file:{self.path}.mp4"]
        pixels = bytearray()
        for number, (frame, step, success) in enumerate(self.frames, 1):
            last = number == len(self.frames)
            outcome, colour = ("SUCCESS", _GREEN) if success else ("FAILURE", _RED) if last else ("", _GREY)
            page = Image.new("RGB", size, _GREY)
            page.paste(Image.fromarray(frame.repeat(scale, 0).repeat(scale, 1)), (0, top))
            pen = ImageDraw.Draw(page)
            pen.rectangle((0, top + height, *size), colour)
            for row, line in enumerate(lines):
                pen.text((_MARGIN, _MARGIN + row * _LINE), line, font=font)
            pen.text((_MARGIN, top + height + _MARGIN), f"step {step}   {outcome}", font=font)
            pixels += page.tobytes() * (math.ceil(self.fps) if last else 1)
        ffmpeg = subprocess.run(command, input=pixels, capture_output=True, start_new_session=True, timeout=_ENCODING_S)
        if ffmpeg.returncode:
            Path(f"{self.path}.mp4").unlink(missing_ok=True)
            complaint = ffmpeg.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise OSError(f"{command[0]} ended with status {ffmpeg.returncode} on {self.path}.mp4. {complaint}")
