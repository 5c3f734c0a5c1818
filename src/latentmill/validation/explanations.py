"""What to tell the user when a check of `schemas.py` fails: the cause, and the fix."""

import numpy as np

from latentmill.core.alignment import Alignment, latent_steps
from latentmill.validation.facts import ColumnFacts, LatentFacts, LayoutFacts, is_number


def explain_column(check: str, facts: ColumnFacts, values: np.ndarray, frames: int, alignment: Alignment) -> str:
    if check == "column_dtype":
        return f"is {values.dtype} {values.shape}, not rows of numbers or text. Leave it out with `source.columns`"
    if check == "numeric_actions":
        return f"holds text{_first_text(values)}. Correct the source, or name other columns with `source.actions`"
    if check == "rows_fit_frames":
        fitting, fix = alignment.fitting_rows(frames), "Export the episode again, or list it under `source.exclude`"
        if rate := alignment.rate_that_fits(len(values), frames):
            fix = f"If each frame has {rate} rows, set `source.rows_per_frame: {rate}`"
        return f"has {len(values)} rows for {frames} frames, which need {fitting[0]} to {fitting[-1]}. {fix}"
    return facts.non_finite


def explain_latents(check: str, facts: LatentFacts) -> str:
    if check == "latent_shape" and facts.other_step_shape:
        return f"starts as {facts.dtype} {facts.shape}, and later steps are {facts.other_step_shape}"
    if check == "latent_shape":
        return f"has the shape {facts.shape}, which holds nothing"
    if check == "latent_dtype":
        return f"is {facts.dtype}, and neither {facts.recipe_dtype} nor integer tokens"
    if check == "t_lat_formula":
        return (
            f"has {facts.steps} steps, but {facts.frames} frames at a time stride of {facts.time_stride} make "
            f"{latent_steps(facts.frames, facts.time_stride, facts.first_step_frames)}. Return a row for each frame, "
            "or set `time_stride` for a video model"
        )
    if check == "mu_logvar_alignment":
        partner = "`logvar`" if facts.output == "mu" else "`mu`"
        found = f"has {facts.partner_shape}" if facts.partner_shape else "is missing"
        return f"has the shape {facts.shape}, but {partner} {found}"
    if check == "finite":
        overflows = facts.dtype == "float16" and facts.non_finite.startswith("infinity")
        return facts.non_finite + (". Values beyond 65504 overflow float16: set `dtype: float32`" if overflows else "")
    return (
        f"runs from {facts.lowest:.0f} to {facts.highest:.0f}, outside the vocabulary of {facts.vocabulary}. "
        "Check the weights"
    )


def explain_layout(check: str, facts: LayoutFacts) -> str:
    if check == "same_cameras":
        return f"It has {facts.latent_fields}, but most episodes have {facts.usual_latent_fields}. Set `source.cameras`"
    fix = "Set `resize`" if facts.role == "latent" else "Export it like the others, or leave that column out"
    return f"{facts.name}: its rows are {facts.layout}, but those of most episodes are {facts.usual_layout}. {fix}"


def _first_text(values: np.ndarray) -> str:
    words = ((place, value) for place, value in np.ndenumerate(values) if not is_number(value))
    return next((f", such as {value.item()!r:.40} in row {place[0]}" for place, value in words), "")
