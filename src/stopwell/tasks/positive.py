"""Infer which of two classes is the positive one, from their names and the name of their column."""

from stopwell.core.names import normalize_name, split_words

NEGATIONS = {"no", "not", "non", "none", "never", "without"}
NEGATIVE_WORDS = {"0", "-1", "false", "f", "no", "n", "negative", "neg", "none", "absent", "nein", "non"}
POSITIVE_WORDS = {"1", "+1", "true", "t", "yes", "y", "positive", "pos", "present", "ja", "oui", "si", "sí"}
UNAMBIGUOUS_NEGATIVE_WORDS = {"no", "none", "false", "negative", "absent"}
"""These make a pair of classes boolean, whatever the other class is called."""
MIN_PREFIX_LENGTH = 4


def _has_negation(name: str) -> bool:
    return not NEGATIONS.isdisjoint(split_words(name))


def _is_negation_of(name: str, other: str) -> bool:
    """Return whether `name` is `other` with a negating prefix, as `non-smoker` is."""
    return any(normalize_name(name) == negation + normalize_name(other) for negation in NEGATIONS)


def _has_same_stem(word: str, other: str) -> bool:
    is_long_enough = min(len(word), len(other)) >= MIN_PREFIX_LENGTH
    return word == other or (is_long_enough and (word.startswith(other) or other.startswith(word)))


def _is_mentioned(class_name: str, column_name: str) -> bool:
    """Return whether `column_name` mentions `class_name`, as `is_fraud` does `fraud`, `fraudulent` and `not fraud`."""
    words = [word for word in split_words(class_name) if word not in NEGATIONS]
    return any(_has_same_stem(word, other) for word in words for other in split_words(column_name))


def infer_positive_class(classes: list[str], column_name: str, target: str) -> str | None:
    """Return the one of two `classes` that a probability in the column `column_name` refers to, or None if unclear.

    `column_name` is that of the submission's column, which may equal `target`.
    """
    words = [name.lower().removesuffix(".0") for name in classes]
    is_negative = [word in NEGATIVE_WORDS for word in words]
    has_both_polarities = any(is_negative) and not POSITIVE_WORDS.isdisjoint(words)
    is_boolean = has_both_polarities or not UNAMBIGUOUS_NEGATIVE_WORDS.isdisjoint(words)
    column_key = normalize_name(column_name)
    is_renamed = column_key != normalize_name(target)

    # The name of a boolean target, such as `day_0` or `grade_1`, does not refer to one of its classes.
    if is_renamed or not is_boolean:
        exact_matches = [name for name in classes if column_key and normalize_name(name) == column_key]
        if len(exact_matches) == 1:
            return exact_matches[0]
        is_mentioned = [
            _is_mentioned(name, column_name) and not (is_boolean and _is_mentioned(name, target)) for name in classes
        ]
        if sum(is_mentioned) == 1:
            index = is_mentioned.index(True)
            return classes[index if _has_negation(column_name) == _has_negation(classes[index]) else 1 - index]
        if all(is_mentioned) and _has_negation(classes[0]) != _has_negation(classes[1]):
            return classes[0 if _has_negation(classes[0]) == _has_negation(column_name) else 1]

    if is_boolean and sum(is_negative) == 1:
        negates_target = is_renamed and _has_negation(column_name) and not _has_negation(target)
        return classes[is_negative.index(negates_target)]
    affirmative_names = [name for name, other in (classes, classes[::-1]) if _is_negation_of(other, name)]
    return affirmative_names[0] if len(affirmative_names) == 1 else None
