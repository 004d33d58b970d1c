"""The limit on what a small file may describe without storing it."""

from ..._io.limits import check_limit

_WEIGHT = 8  # such a value is held several times over before it is rounded and planned


def check_growth(count: int, subject: str) -> None:
    """Refuse `count` values beyond those that the model's own size accounts for."""
    check_limit(
        "max_elements",
        count * _WEIGHT,
        f"{subject} would make {count} values that the model does not store, and each counts as "
        f"{_WEIGHT}",
        "Export the model with its weights stored",
    )
