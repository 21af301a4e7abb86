"""Renders an excerpt of a track as a WAV file for the browser."""

import io
import wave
from collections.abc import Iterator
from pathlib import Path

import av
from av.container import InputContainer

from streamgenre.errors import SourceError
from streamgenre.sources.decoding.containers import open_container

PLAYBACK_RATE = 48000


def _decode_frames(container: InputContainer, start_s: int) -> Iterator[av.AudioFrame]:
    """Yield 16-bit stereo frames at `PLAYBACK_RATE` from `start_s` on, skipping corrupt packets."""
    resampler = av.AudioResampler("s16", "stereo", PLAYBACK_RATE)
    origin_s = (container.start_time or 0) / av.time_base
    container.seek(int((origin_s + max(start_s - 1, 0)) * av.time_base))
    for packet in container.demux(audio=0):
        try:
            for frame in packet.decode():
                if isinstance(frame, av.AudioFrame) and (frame.time or 0) - origin_s >= start_s:
                    yield from resampler.resample(frame)
        except (av.FFmpegError, ValueError):
            continue


def render_excerpt_wav(path: Path, start_s: int, end_s: int) -> bytes:
    """Return `start_s` to `end_s` of the file at full quality as PCM WAV, which every browser plays."""
    output = io.BytesIO()
    with open_container(str(path)) as container, wave.open(output, "wb") as wav_file:
        wav_file.setparams((2, 2, PLAYBACK_RATE, 0, "NONE", ""))
        try:
            for frame in _decode_frames(container, start_s):
                wav_file.writeframesraw(frame.to_ndarray().tobytes())
                if wav_file.tell() >= (end_s - start_s) * PLAYBACK_RATE:
                    break
        except av.FFmpegError:
            raise SourceError("its file is damaged") from None
        if not wav_file.tell():
            raise SourceError("its file has no sound there")
    return output.getvalue()
