"""Episodes as H.264 files."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np


def write_video(path: str, frames: Sequence[np.ndarray], fps: int) -> None:
    """Write [height, width, 3] uint8 frames, holding the last one for a moment so that the outcome is seen."""
    import imageio_ffmpeg

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    height, width, _ = frames[0].shape
    writer = imageio_ffmpeg.write_frames(path, (width, height), fps=fps, macro_block_size=2, ffmpeg_log_level="error")
    writer.send(None)
    for frame in [*frames, *[frames[-1]] * (fps // 2)]:
        writer.send(np.ascontiguousarray(frame))
    writer.close()
