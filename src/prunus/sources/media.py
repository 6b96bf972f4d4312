"""Decode an image or audio cell, which holds a path, bytes, or a dict of both."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from scipy.signal import resample_poly

from prunus.errors import PrunusError, import_optional, wrap_errors


def read_image(cell: Any, base_directory: Path) -> Any:
    """Return the RGB image in `cell`, with its EXIF orientation applied."""
    pil_image, pil_operations = (
        import_optional("PIL.Image", "vision"),
        import_optional("PIL.ImageOps", "vision"),
    )
    name, source = _resolve_cell(cell, base_directory)
    with wrap_errors(f"cannot read the image {name}"), pil_image.open(source) as stored:
        image = pil_operations.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # convert() would clip 16-bit values at 255.
            image = pil_image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")


def read_mask(cell: Any, base_directory: Path) -> Any:
    """Return the single-channel image of class ids in `cell`, with its EXIF orientation applied."""
    pil_image, pil_operations = (
        import_optional("PIL.Image", "vision"),
        import_optional("PIL.ImageOps", "vision"),
    )
    name, source = _resolve_cell(cell, base_directory)
    with wrap_errors(f"cannot read the mask {name}"), pil_image.open(source) as stored:
        if len(stored.getbands()) != 1:
            raise PrunusError(f"expected one channel of class ids; got the mode {stored.mode}")
        return pil_operations.exif_transpose(stored)


def read_audio(cell: Any, base_directory: Path, sampling_rate: int) -> np.ndarray:
    """Return the mono waveform in `cell`, resampled to `sampling_rate`."""
    soundfile = import_optional("soundfile", "audio")
    if isinstance(cell, dict) and "array" in cell:
        waveform, stored_rate = np.asarray(cell["array"], np.float32), cell["sampling_rate"]
    else:
        name, source = _resolve_cell(cell, base_directory)
        with wrap_errors(f"cannot read the audio {name}"):
            channels, stored_rate = soundfile.read(source, dtype="float32", always_2d=True)
        waveform = channels.mean(axis=1)
    return resample_poly(waveform, sampling_rate, stored_rate)


def _resolve_cell(cell: Any, base_directory: Path) -> tuple[str, Path | io.BytesIO]:
    """Return a name for error messages, and the path or buffer to decode."""
    path, content = (
        (cell.get("path"), cell.get("bytes")) if isinstance(cell, dict) else (cell, cell)
    )
    if isinstance(content, bytes):
        return path if isinstance(path, str) else "in the cell", io.BytesIO(content)
    return str(base_directory / str(path)), base_directory / str(path)
