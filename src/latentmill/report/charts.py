"""Compute the values and captions of the report's bar charts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from latentmill.checking.sample import SampledEpisode, evenly_spaced
from latentmill.core.messages import count, some
from latentmill.core.statistics import Moments, by_channel, is_constant
from latentmill.store.records import Manifest

MAX_BARS = 128
MAX_ACTION_COLUMNS = 32
DEAD_STD_SHARE = 0.01  # a dimension is dead below this share of the median dimension's standard deviation
INACTIVE_NATS = 0.01  # a dimension with a lower KL divergence carries almost no information


@dataclass(frozen=True)
class Chart:
    title: str
    values: list[float]
    left: str
    right: str
    note: str = ""


def histogram(title: str, values: np.ndarray) -> Chart:
    low, high = float(values.min()), float(values.max())
    is_few_integers = values.dtype.kind in "biu" and high - low < 32
    bins = np.arange(low - 0.5, high + 1) if is_few_integers else np.linspace(low, high if high > low else low + 1, 25)
    return Chart(title, np.histogram(values.astype(float), bins)[0].tolist(), f"{low:.4g}", f"{high:.4g}")


def latent_charts(manifest: Manifest, sample: Sequence[SampledEpisode]) -> Iterator[Chart]:
    def sampled(name: str) -> np.ndarray:
        return by_channel(np.concatenate([episode.fields[name] for episode in sample]))

    for name, _ in sample[0].record.latents():
        if vocabulary := manifest.fields[name].vocabulary:
            yield _codebook_use(name, sampled(name), vocabulary)
        elif (camera := name.removeprefix("logvar.")) != name:
            yield _kl_divergence(camera, sampled(f"mu.{camera}"), sampled(name))
        else:
            yield _standard_deviation(name, manifest.statistics[name].moments())


def action_charts(manifest: Manifest, sample: Sequence[SampledEpisode]) -> list[Chart]:
    charts = []
    for name, field in manifest.fields.items():
        if field.role == "actions" and (parts := [e.fields[name] for e in sample if name in e.fields]):
            columns = by_channel(np.concatenate(parts)).T
            charts += [histogram(f"{name}[{n}]" if field.shape else name, column) for n, column in enumerate(columns)]
    return charts[:MAX_ACTION_COLUMNS]


def _codebook_use(name: str, tokens: np.ndarray, vocabulary: int) -> Chart:
    uses = np.bincount(tokens.ravel().astype(np.int64), minlength=vocabulary)
    shares = uses[uses > 0] / uses.sum()
    note = f"{len(shares):,} of {vocabulary:,} codes are used. Perplexity: {np.exp(-shares @ np.log(shares)):.1f}."
    return _ranked(f"{name}: codebook use", uses, "code", note)


def _kl_divergence(camera: str, mu: np.ndarray, logvar: np.ndarray) -> Chart:
    nats = (np.square(mu, dtype=float) + np.exp(logvar, dtype=float) - 1 - logvar).mean(0) / 2
    note = (
        f"{nats.sum():.3g} nats in all. {count(int((nats < INACTIVE_NATS).sum()), 'dimension')} under {INACTIVE_NATS}."
    )
    return _ranked(f"{camera}: KL per dimension", nats, "dimension", note)


def _standard_deviation(name: str, moments: Moments) -> Chart:
    std = np.sqrt(moments.variance)
    dead = np.flatnonzero(is_constant(moments.mean, std) | (std < DEAD_STD_SHARE * np.median(std)))
    named = f": {some(map(str, dead))}" if len(dead) else ""
    note = f"{len(dead):,} of {len(std):,} dimensions are dead{named}."
    return _ranked(f"{name}: spread per dimension", std, "dimension", note)


def _ranked(title: str, values: np.ndarray, noun: str, note: str) -> Chart:
    ranked = evenly_spaced(np.sort(values)[::-1].tolist(), MAX_BARS)
    return Chart(title, ranked, f"highest {noun}: {ranked[0]:.4g}", f"lowest: {ranked[-1]:.4g}", note)
