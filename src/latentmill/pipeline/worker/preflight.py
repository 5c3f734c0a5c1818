"""Refusing a key that does not fit the model or the source, before anything is encoded."""

from latentmill.core.errors import EpisodeError, JobError, MisfitError
from latentmill.pipeline.planning.plan import Plan
from latentmill.pipeline.worker.model import DatasetModel
from latentmill.pipeline.worker.reader import Reader


def check_fit(plan: Plan, model: DatasetModel, reader: Reader) -> None:
    """A key is at fault if it fits none of a few episodes from all over the source. Otherwise each fails alone."""
    dataset = plan.datasets[model.name]
    if dataset.base_recipe == model.recipe.hash or not model.recipe.depends_on_source:
        return
    misfits = []
    for ref in plan.sample(model.name):
        try:
            for frames, framing in reader.first_frames(ref, model.name):
                model.runner.check_fit(frames, framing)
        except MisfitError as error:
            misfits.append(f"`datasets.{model.name}` does not fit the source, as episode {ref.id} shows. {error}")
        except EpisodeError:
            continue  # the read stage will report it
        else:
            return
    if misfits:
        raise JobError(misfits[0])
