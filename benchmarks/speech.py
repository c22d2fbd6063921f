"""Synthesized speech, encoded in the formats that clients upload."""

import io
import shutil
import subprocess

import av
import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE = 22_050  # espeak-ng's
SENTENCES = [
    "The weather is nice today.",
    "Please bring three apples and a bottle of water.",
    "My brother works in a hospital near the river.",
    "We will meet at the station tomorrow morning.",
    "The children are playing in the garden.",
    "She opened the window and looked at the mountains.",
    "This computer is much faster than the old one.",
    "They have lived in this city for twenty years.",
    "Do you want coffee or tea with your breakfast?",
    "The meeting starts at nine in the morning.",
    "He forgot his keys on the kitchen table.",
    "Music makes people happy all around the world.",
    "Thank you very much for your help.",
]
_WAV_HEADER_BYTES = 44


def synthesize_speech(text: str, voice: str = "en-us") -> NDArray[np.int16]:
    if not shutil.which("espeak-ng"):
        raise FileNotFoundError("espeak-ng is not installed; run apt-get install espeak-ng")
    command = ["espeak-ng", "--stdout", "-v", voice, "-s", "140"]
    wav = subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    return np.frombuffer(wav[_WAV_HEADER_BYTES:], np.int16)


def encode_audio(
    samples: NDArray[np.int16],
    container_format: str = "wav",
    codec: str = "pcm_s16le",
    rate: int = SAMPLE_RATE,
    layout: str = "mono",
) -> bytes:
    """Encode mono `samples` at `SAMPLE_RATE`, converted to `rate` and `layout`."""
    frame = av.AudioFrame.from_ndarray(samples[None].copy(), format="s16", layout="mono")
    frame.sample_rate, frame.pts = SAMPLE_RATE, 0
    file = io.BytesIO()
    with av.open(file, "w", container_format) as container:
        stream = container.add_stream(codec, rate, layout=layout)
        assert isinstance(stream, av.AudioStream)
        stream.cctx.bit_rate = 64_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
