"""Find frames of other episodes whose latents are nearest to a few chosen frames."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from latentmill.checking.sample import SampledEpisode, evenly_spaced, features, latent_names
from latentmill.report.pictures import Pictures, data_uri
from latentmill.store.records import Manifest

SEARCHED_EPISODES, QUERIES, NEIGHBOURS = 12, 4, 5


@dataclass(frozen=True)
class Neighbour:
    episode: str
    frame: int
    distance: float | None  # relative to the median. The chosen frame itself has none
    picture: str | None


def neighbours(manifest: Manifest, sample: Sequence[SampledEpisode], pictures: Pictures) -> Iterator[list[Neighbour]]:
    """Yield a frame of the first camera, with its nearest neighbour in each of a few other episodes.

    Its own episode is left out, with all its clips, because the nearest frame there would just be the next one.
    """
    sample = evenly_spaced(list({each.record.episode: each for each in sample}.values()), SEARCHED_EPISODES)
    if len(sample) < 2:
        return
    name = latent_names(sample[0].record)[0]
    latents = features(sample, name)

    def shown(index: int, step: int, distance: float | None) -> Neighbour:
        record = sample[index].record
        frame = record.first_frame + int(sample[index].fields["steps"][step]) // manifest.alignment.rows_per_frame
        found = [data_uri(pixels) for pixels in pictures.seen(record, manifest.fields[name].camera or "", [frame])]
        return Neighbour(record.episode, frame, distance, found[0] if found else None)

    for own in evenly_spaced(range(len(sample)), QUERIES):
        step = len(latents[own]) // 2
        distances = [np.linalg.norm(values - latents[own][step], axis=1) for values in latents]
        median = float(np.median(np.concatenate(distances))) or 1
        others = sorted((n for n in range(len(sample)) if n != own), key=lambda n: distances[n].min())[:NEIGHBOURS]
        nearest = (shown(n, int(distances[n].argmin()), float(distances[n].min()) / median) for n in others)
        yield [shown(own, step, None), *nearest]
