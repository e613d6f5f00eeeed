"""Show downloads and builds under their model's name: as bars on a terminal, and elsewhere as plain lines."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_MODEL_VARIABLE = "DESPINA_PREPARING"
"""It carries the name to the processes that build."""
_SHOWN_BYTES = 1_000_000
_LINE_SECONDS = 10


@contextmanager
def building_for(model: str) -> Iterator[None]:
    earlier = os.environ.get(_MODEL_VARIABLE, "")
    os.environ[_MODEL_VARIABLE] = model
    try:
        yield
    finally:
        os.environ[_MODEL_VARIABLE] = earlier


def announce_build(what: str) -> None:
    if model := os.environ.get(_MODEL_VARIABLE):
        _say(f"Building the {what} for {model}")


def layer_bar(what: str, layers: range) -> Iterable[int]:
    from tqdm import tqdm

    label = f"{model}: {what}" if (model := os.environ.get(_MODEL_VARIABLE)) else f"Building the {what}"
    return tqdm(layers, label, unit="layer", leave=False, mininterval=1, disable=None)


def download_bar(model_id: str, name: str) -> Any:
    """A `tqdm_class` for the hub's client."""
    short_name = name if name.count("/") < 2 else name.rpartition("/")[2]  # A deep path would leave the bar no room.
    return type("DownloadBar", (_DownloadBar,), {"label": f"{model_id}: {short_name}"})


class _DownloadBar:
    """Xet counts the bytes that it has received and those that it has written. Either may be ahead."""

    label: str

    def __init__(self, *, total: int | None = None, initial: int = 0, **_style: object) -> None:
        from huggingface_hub.constants import HF_HUB_DISABLE_PROGRESS_BARS
        from tqdm import tqdm

        self.total = total
        self._written = self._received = initial
        # Only the user's setting counts: silencing transformers' bars turns off the hub's too.
        self._is_shown = (total or 0) >= _SHOWN_BYTES and not HF_HUB_DISABLE_PROGRESS_BARS
        self._next_line = 0.0
        off = None if self._is_shown else True  # With `None`, tqdm draws only on a terminal.
        self._bar = tqdm(None, self.label, total, False, initial=initial, unit="B", unit_scale=True, disable=off)
        self._show()

    def __enter__(self) -> "_DownloadBar":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def update(self, num_bytes: int) -> None:
        self._written += num_bytes
        self._show()

    def update_transfer(self, num_bytes: int) -> None:
        self._received += num_bytes
        self._show()

    def set_postfix_str(self, _rate: str, refresh: bool = True) -> None:
        """The bar measures its own."""

    set_transfer_postfix_str = set_postfix_str

    def refresh(self) -> None:
        self._bar.refresh()

    def close(self) -> None:
        self._bar.close()
        if self._is_shown:
            self._bar.write(self._line(self._written), sys.stderr)

    def _show(self) -> None:
        done = min(max(self._written, self._received), self.total or 0)
        self._bar.update(done - self._bar.n)
        if self._is_shown and self._bar.disable and time.monotonic() >= self._next_line:
            self._next_line = time.monotonic() + _LINE_SECONDS
            _say(self._line(done))

    def _line(self, done: int) -> str:
        return f"{self.label}: {done / 1e6:,.0f} of {(self.total or 0) / 1e6:,.0f} MB"


def _say(line: str) -> None:
    with suppress(OSError):  # The terminal may have been closed.
        sys.stderr.write(f"{line}\n")
