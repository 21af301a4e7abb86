"""Audio capture from input devices, through PortAudio."""

import queue
import time
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

from streamgenre.arrays import Floats
from streamgenre.dsp.resampling import MonoResampler, to_float
from streamgenre.errors import SourceError
from streamgenre.sources.base import AudioGap, Items, StallMonitor
from streamgenre.sources.pulse import PulsePin, RouteGuard

BLOCK_S = 0.025
MAX_QUEUED_S = 30
ROUTE_CHECK_INTERVAL_S = 0.5
"""Audio from PulseAudio is withheld for up to this long, until its source has been verified."""
ALSA_PLUGIN_CHANNEL_COUNT = 128


@dataclass(frozen=True)
class Device:
    """An input device, as PortAudio lists it."""

    index: int
    name: str
    channel_count: int
    sample_rate: int
    is_default: bool


def _import_sounddevice() -> Any:
    try:
        import sounddevice
    except OSError:
        raise SourceError(
            "audio devices require the PortAudio library; install it (Debian and Ubuntu: apt install libportaudio2)"
        ) from None
    return sounddevice


def list_input_devices() -> list[Device]:
    sounddevice = _import_sounddevice()
    default_index = sounddevice.default.device[0]
    return [
        Device(
            index, info["name"], info["max_input_channels"], round(info["default_samplerate"]), index == default_index
        )
        for index, info in enumerate(sounddevice.query_devices())
        if info["max_input_channels"]
    ]


def select_device(name: str, devices: list[Device]) -> Device:
    """Return the device with exactly this `name`, or else the default if it is requested, or the only partial match.

    Indices are not accepted, because they change when devices are added or removed.
    """
    matches = (
        [device for device in devices if device.name == name]
        or [device for device in devices if name in ("", "default") and device.is_default]
        or [device for device in devices if name and name.casefold() in device.name.casefold()]
    )
    if not matches:
        raise SourceError("no such input device; `streamgenre devices` lists them")
    if len({device.name for device in matches}) > 1:
        raise SourceError("matches several input devices: " + ", ".join(device.name for device in matches))
    return matches[0]


class CaptureQueue:
    """A bounded queue of blocks from PortAudio's thread, which records the duration of those that are dropped."""

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate = sample_rate
        self._blocks: queue.Queue[tuple[Floats, float]] = queue.Queue(round(MAX_QUEUED_S / BLOCK_S))
        self._lost_s = 0.0
        self._last_callback_time = time.monotonic()

    def enqueue_block(self, samples: Floats, frame_count: int, _times: object, flags: Any) -> None:
        """Queue `samples`, of shape (frame_count, channels). PortAudio calls this on its own thread."""
        now = time.monotonic()
        block_s = frame_count / self._sample_rate
        if flags.input_overflow:
            self._lost_s += max(now - self._last_callback_time - block_s, block_s)
        self._last_callback_time = now
        try:
            self._blocks.put((to_float(samples).T, self._lost_s), timeout=0.5)
            self._lost_s = 0.0
        except queue.Full:
            self._lost_s += block_s

    def _dequeue_blocks(self, monitor: StallMonitor, stream: Any) -> list[tuple[Floats, float]]:
        """Wait for a block, and return all that are queued, each with the seconds that were lost before it."""
        while True:
            try:
                first_block = self._blocks.get(timeout=min(monitor.require_remaining_s(), 0.5))
            except queue.Empty:
                if not stream.active:
                    raise SourceError("the device stopped") from None
            else:
                return [first_block, *(self._blocks.get() for _ in range(self._blocks.qsize()))]

    def iter_items(self, monitor: StallMonitor, stream: Any, guard: RouteGuard | None = None) -> Items:
        """Yield the captured audio. `guard` verifies the route between capturing a block and yielding it."""
        resampler = MonoResampler()
        while True:
            blocks = self._dequeue_blocks(monitor, stream)
            next_check_time = time.monotonic() + ROUTE_CHECK_INTERVAL_S
            monitor.reset_timeout()
            if guard and guard.is_active:
                guard.verify_route()
            for channels, lost_s in blocks:
                if lost_s:
                    yield from resampler.flush()
                    yield AudioGap(lost_s, "the device's buffer overflowed")
                yield from resampler.push(channels, self._sample_rate)
                monitor.reset_timeout()
            if guard and guard.is_active:
                monitor.cancelled.wait(next_check_time - time.monotonic())
                monitor.reset_timeout()


_active_captures: set[CaptureQueue] = set()


def read_device(name: str, monitor: StallMonitor, pin: PulsePin | None = None) -> Items:
    """Yield the items of the device `name`. Pass the same `pin` to every attempt, to keep one PulseAudio source."""
    sounddevice = _import_sounddevice()
    try:
        if not _active_captures:  # PortAudio scans devices only on initialization, which closes every stream.
            sounddevice._terminate()
            sounddevice._initialize()
        device = select_device(name, list_input_devices())
        # ALSA plug-ins report 128 channels, accept any rate and downmix. A card supplies its first two channels.
        is_plugin = device.channel_count >= ALSA_PLUGIN_CHANNEL_COUNT
        channel_count, sample_rate = (1, 48000) if is_plugin else (min(device.channel_count, 2), device.sample_rate)
        capture = CaptureQueue(sample_rate)
        block_samples = round(sample_rate * BLOCK_S)
        monitor.reset_timeout()
        is_hardware = "(hw:" in device.name
        guard = None if is_hardware else RouteGuard(pin or PulsePin(), monitor)
        with guard.select_pinned_source() if guard else nullcontext():
            stream = sounddevice.InputStream(
                sample_rate, block_samples, device.index, channel_count, "int16", callback=capture.enqueue_block
            )
        with closing(stream):
            _active_captures.add(capture)
            try:
                stream.start()
                monitor.reset_timeout()
                yield from capture.iter_items(monitor, stream, guard)
            finally:
                _active_captures.discard(capture)
    except sounddevice.PortAudioError as error:
        raise SourceError(f"cannot read the device: {error.args[0]}") from None
