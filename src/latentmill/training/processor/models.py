"""A processor's models, each loaded when it is first needed. The light install never imports this module."""

from collections.abc import Mapping

from latentmill.cache.live import LiveEncoder
from latentmill.cache.live_stream import LiveStream
from latentmill.cache.live_text import LiveText
from latentmill.cache.used_models import OWN_MODEL
from latentmill.training.processor.settings import Settings


class Models:
    def __init__(self, settings: Settings, moved: Mapping[str, str], device: str | None, trust: bool) -> None:
        """Loads those whose weights have `moved` at once, so that other weights are refused before the first frame."""
        self._settings, self._moved, self._device, self._trust = settings, moved, device, trust
        self._of_frames: dict[str, LiveEncoder] = {}
        self._of_text: dict[str, LiveText] = {}
        for name in (key.removesuffix(".tokenizer") for key in moved):
            (self.of_text if name in settings.texts else self.of_frames)(name)

    def of_frames(self, name: str) -> LiveEncoder:
        """The dataset's own model, or that of an extra field."""
        if name not in self._of_frames:
            used = self._settings.model if name == OWN_MODEL else self._settings.model.of_extra(name)
            self._of_frames[name] = LiveEncoder(used, self._moved.get(name), self._device, self._trust, name)
        return self._of_frames[name]

    def of_text(self, name: str) -> LiveText:
        if name not in self._of_text:
            weights, tokenizer = self._moved.get(name), self._moved.get(f"{name}.tokenizer")
            self._of_text[name] = LiveText(self._settings.texts[name], weights, tokenizer, self._device)
        return self._of_text[name]

    def stream(self) -> LiveStream:
        return LiveStream(self.of_frames(OWN_MODEL))
