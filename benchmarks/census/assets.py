"""Blank stand-ins for the images and sounds that vLLM's tests download, so that none is needed."""

import wave
from pathlib import Path

IMAGE_PIXELS = (1600, 1200)
SOUND_SECONDS, SAMPLES_PER_SECOND = 15, 16000


def write_assets(cache: Path) -> Path:
    """Returns the folder, for VLLM_ASSETS_CACHE."""
    from PIL import Image

    (folder := cache / "vllm_public_assets").mkdir(parents=True, exist_ok=True)
    for name in ("cherry_blossom", "stop_sign"):
        Image.new("RGB", IMAGE_PIXELS, "white").save(folder / f"{name}.jpg")
    for name in ("mary_had_lamb", "winning_call"):
        # Readers go by a sound's contents, not by its suffix.
        with wave.open(str(folder / f"{name}.ogg"), "wb") as sound:
            sound.setparams((1, 2, SAMPLES_PER_SECOND, 0, "NONE", ""))
            sound.writeframes(bytes(2 * SOUND_SECONDS * SAMPLES_PER_SECOND))
    return cache
