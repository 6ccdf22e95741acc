"""Running the harness's cases on kernels that do nothing: no result is judged, and every call must still be valid."""

from types import SimpleNamespace

from ssd_qualify.checks import replay
from ssd_qualify.checks.attention.subject import Attention
from ssd_qualify.checks.conv2d.subject import Conv2d
from ssd_qualify.checks.fp8.product import Scaled
from ssd_qualify.checks.fp8.quantization import Quantized
from ssd_qualify.checks.stream.subject import Session
from ssd_qualify.checks.trial import Trial


def expect_nothing(k, monkeypatch):
    for name in ("record", "expect_none", "_queue"):
        monkeypatch.setattr(Trial, name, lambda *_, **__: None)
    monkeypatch.setattr(replay, "capture", lambda call, device: (SimpleNamespace(replay=lambda: None), call()))
    monkeypatch.setattr(Attention, "judge", lambda *_: None)  # its oracle is quadratic
    for subject in (Scaled, Quantized, Conv2d):  # theirs are slow on a CPU
        monkeypatch.setattr(subject, "judge", lambda *_: None)
    # A rewind is checked against lengths that only the kernels advance.
    monkeypatch.setattr(Session, "overdraw", lambda *_: None)
    if hasattr(k, "StreamCache"):  # the first release has none
        monkeypatch.setattr(k.StreamCache, "rewind", lambda *_: None)


def is_light(case):
    """The others spend seconds of a CPU on their float64 oracle or on compiling, or take gigabytes."""
    return not case.exclusive and not case.check.endswith((".strips", "_large", "_compiled"))
