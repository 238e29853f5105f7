"""The `text` and `table` sections of an experiment."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field

from stopwell.core.settings import Count, Settings
from stopwell.core.user_code import ImportSpec
from stopwell.features.encoders.settings import Encoder

if TYPE_CHECKING:
    from stopwell.data.rows import Rows

HIGH_CARDINALITY = 20
"""By default, a category with more values than this is target-encoded."""
NETWORK_TABLE_DEFAULTS = {
    "scaling": "robust",
    "statistics": HIGH_CARDINALITY,
    "dates": True,
    "integer_categories": True,
}
"""The `table` settings that suit networks and linear models."""
SHORT_TEXT_LENGTH = 400
"""In characters. Shorter texts have so few words that they need bigrams and character n-grams too."""


def infer_text_settings(train: Rows) -> dict[str, int | bool]:
    """Return the `text` settings that suit the texts in `train`."""
    is_short = train.inputs.iloc[:, 0].str.len().median() < SHORT_TEXT_LENGTH
    return {"ngrams": 2, "characters": True, "min_texts": 2} if is_short else {}


class TextSettings(Settings):
    weighting: Literal["tfidf", "presence", "none"] = "tfidf"
    """With `none`, only an encoder reads the texts."""
    max_words: Count = 50_000
    """Keep this many terms of the highest document frequency, and as many character n-grams."""
    min_texts: Count = 1
    """The minimum document frequency of a term."""
    ngrams: Annotated[int, Field(ge=1, le=3)] = 1
    """The maximum number of words in a term."""
    characters: bool = False
    """Also count n-grams of 2 to 5 characters within words."""
    strip: list[Literal["headers", "footers", "quotes"]] = []
    """The parts to remove from an e-mail or a post, which identify its author or thread rather than its subject."""


class TableSettings(Settings):
    bins: Annotated[int, Field(ge=0, le=255)] = 0
    """A network also reads each number's piecewise-linear encoding over up to this many quantile bins."""
    max_categories: Count = 1000
    scaling: Literal["standard", "robust"] = "standard"
    """`robust` scales by the median and the quartiles, and clips large values smoothly."""
    statistics: Count | None = None
    """A category with more values than this is also target-encoded."""
    dates: bool = False
    """Also read the differences between dates, and the sine and cosine of their phase in the year, week and day."""
    integer_categories: bool = False
    """Also read a column of integers as a category, if its values predict the target in a way that its order cannot."""
    history: bool | None = None
    """Whether to read each series' own past. By default a forecast does."""
    derived: list[Literal["crosses", "aggregates", "arithmetic", "linear", "kernel", "neighbors"]] = []
    """The kinds of features to derive from several columns. The most useful on the training rows are kept."""


class FeatureConfig(Settings):
    """All that fitted features depend on, apart from the training rows. The field names are the stored keys."""

    text: TextSettings = TextSettings()
    table: TableSettings = TableSettings()
    transformer: ImportSpec | None = None
    encoders: list[Encoder] = []
    for_trees: bool = False
    """Whether to give unscaled numbers and category codes, in place of scaled numbers and one-hot columns."""
    for_tuning: bool = False
    """Whether the encoder is fine-tuned, so that the model takes raw texts or images."""
    as_frame: bool = False
    """Whether the model takes the parsed table as a DataFrame, and encodes it itself."""
