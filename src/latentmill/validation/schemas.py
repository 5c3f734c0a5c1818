"""The pandera schemas. They alone decide whether an episode or a version may be published.

Each describes a table of facts that were measured on the data, so that one call of pandera judges many episodes.
`facts.py` defines the columns, and `explanations.py` has a message for each check.
"""

import pandas as pd
import pandera.pandas as pa


def expected_steps(table: pd.DataFrame) -> pd.Series:
    """T_lat = 1 + ceil((T - f) / s), where the first step holds f frames. f is 1 except for video backbones."""
    return 1 + (table["frames"] - table["first_step_frames"] + table["time_stride"] - 1) // table["time_stride"]


class Columns(pa.DataFrameModel):
    """A row for each column of an episode. Checked when it is opened, so that a bad one costs no encoding."""

    @pa.dataframe_check
    def column_dtype(cls, table: pd.DataFrame) -> pd.Series:
        is_number = table["kind"].isin(list("biuf")) & (table["item_bytes"] <= 8)
        return (table["axes"] >= 1) & (is_number | table["kind"].isin(list("US")))

    @pa.dataframe_check
    def numeric_actions(cls, table: pd.DataFrame) -> pd.Series:
        """An action may be a word, as in MineRL. Numbers among words mean that some cells did not parse."""
        are_words = (table["role"] == "actions") & ~table["has_numbers_as_text"]
        return (table["role"] == "column") | table["kind"].isin(list("biuf")) | are_words

    @pa.dataframe_check
    def rows_fit_frames(cls, table: pd.DataFrame) -> pd.Series:
        return (table["role"] == "column") | ((table["missing_rows"] == 0) & (table["surplus_rows"] == 0))

    @pa.dataframe_check
    def finite(cls, table: pd.DataFrame) -> pd.Series:
        return (table["role"] == "column") | (table["non_finite"] == "")


class Latents(pa.DataFrameModel):
    """A row for each output of the encoder, for each camera of each episode or clip. Checked before its receipt."""

    @pa.dataframe_check
    def latent_shape(cls, table: pd.DataFrame) -> pd.Series:
        return (table["step_values"] > 0) & (table["other_step_shape"] == "")

    @pa.dataframe_check
    def latent_dtype(cls, table: pd.DataFrame) -> pd.Series:
        return (table["dtype"] == table["recipe_dtype"]) | table["kind"].isin(list("iu"))

    @pa.dataframe_check
    def t_lat_formula(cls, table: pd.DataFrame) -> pd.Series:
        return table["steps"] == expected_steps(table)

    @pa.dataframe_check
    def mu_logvar_alignment(cls, table: pd.DataFrame) -> pd.Series:
        return ~table["output"].isin(["mu", "logvar"]) | (table["shape"] == table["partner_shape"])

    @pa.dataframe_check
    def finite(cls, table: pd.DataFrame) -> pd.Series:
        return table["non_finite"] == ""

    @pa.dataframe_check
    def in_vocabulary(cls, table: pd.DataFrame) -> pd.Series:
        return (table["vocabulary"] == 0) | ((table["lowest"] >= 0) & (table["highest"] < table["vocabulary"]))


class TextEmbeddings(pa.DataFrameModel):
    """A row for each task's embedding. Checked before its receipt, and by `latentmill verify`."""

    @pa.dataframe_check
    def embedding_shape(cls, table: pd.DataFrame) -> pd.Series:
        return (table["axes"] == 2) & (table["width"] >= 1)

    @pa.dataframe_check
    def token_count(cls, table: pd.DataFrame) -> pd.Series:
        return table["tokens"].between(table["fewest_tokens"], table["most_tokens"])

    @pa.dataframe_check
    def embedding_dtype(cls, table: pd.DataFrame) -> pd.Series:
        return table["dtype"] == table["recipe_dtype"]

    @pa.dataframe_check
    def finite(cls, table: pd.DataFrame) -> pd.Series:
        return table["non_finite"] == ""


class Layouts(pa.DataFrameModel):
    """A row for each field of each group of episodes that look alike. A version has one shape and dtype per field."""

    @pa.dataframe_check
    def same_cameras(cls, table: pd.DataFrame) -> pd.Series:
        return table["latent_fields"] == table["usual_latent_fields"]

    @pa.dataframe_check
    def same_shape_and_dtype(cls, table: pd.DataFrame) -> pd.Series:
        return table["layout"] == table["usual_layout"]


class EpisodeTable(pa.DataFrameModel):
    """A row for each episode record of a version. Checked before it is published, and by `latentmill verify`."""

    @pa.dataframe_check
    def unique_id(cls, table: pd.DataFrame) -> pd.Series:
        return ~table["id"].duplicated()

    @pa.dataframe_check
    def has_frames(cls, table: pd.DataFrame) -> pd.Series:
        return table["frames"] >= 1

    @pa.dataframe_check
    def has_every_latent(cls, table: pd.DataFrame) -> pd.Series:
        return (table["latent_fields"] >= 1) & (table["missing_latent_fields"] == 0)

    @pa.dataframe_check
    def t_lat_formula(cls, table: pd.DataFrame) -> pd.Series:
        return (table["fewest_steps"] == expected_steps(table)) & (table["most_steps"] == expected_steps(table))

    @pa.dataframe_check
    def fields_agree(cls, table: pd.DataFrame) -> pd.Series:
        return table["differing_fields"] == 0


class ShardFiles(pa.DataFrameModel):
    """A row for each shard file that a version points into. Checked before it is published."""

    @pa.dataframe_check
    def whole_file(cls, table: pd.DataFrame) -> pd.Series:
        return table["stored_bytes"] >= table["needed_bytes"]
