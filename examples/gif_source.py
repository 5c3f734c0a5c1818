"""A source format of your own: an animated GIF for each episode, with its actions in a .txt file of the same name.

Register it in your package's pyproject.toml:

    [project.entry-points."latentmill.sources"]
    gif = "gif_source:Gifs"
"""

import numpy as np
from PIL import Image, ImageSequence

from latentmill.plugin import Episode, EpisodeRef, Frames, Source, open_file


class Gifs(Source):
    looks_for = "a .gif for each episode"

    @staticmethod
    def recognises(tree):
        return bool(tree.ending(".gif"))

    def episodes(self, tree):
        for name, gif in tree.ending(".gif").items():
            if actions := tree.files.get(f"{name[:-4]}.txt"):
                yield EpisodeRef(name[:-4], (gif, actions))  # read again if either file changes
            else:
                yield EpisodeRef(name[:-4], (gif,), problem=f"{gif.uri} has no .txt beside it. Restore it.")

    def read(self, ref):
        def chunks():
            with open_file(ref.files[0]) as file:
                for frame in ImageSequence.Iterator(Image.open(file)):
                    yield np.asarray(frame.convert("RGB"))[None]

        with open_file(ref.files[0]) as gif, open_file(ref.files[1]) as text:
            return Episode({"frames": Frames(Image.open(gif).n_frames, chunks)}, {"actions": np.loadtxt(text, ndmin=2)})
