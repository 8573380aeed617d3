"""The arguments that `read_csv`, `read_table` and `from_frame` share."""

import io
import math
import zoneinfo
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from pyccnn._validation import check_bool, check_choice, check_positive
from pyccnn.errors import SettingError

_CHOICES = {
    "repeats": ("mean", "first", "last"),
    "missing": ("bridge",),
    "gaps": ("split",),
    "decimal": (".", ","),
}


@dataclass(frozen=True)
class TableOptions:
    """How a table is converted to records. `read_csv` documents the fields."""

    time: str | None = None
    outputs: str | Sequence[str] | None = None
    inputs: str | Sequence[str] | None = None
    hold: str | None = None
    id: str | None = None
    wide: bool = False
    repeats: str | None = None
    missing: str | None = None
    gaps: str | None = None
    max_gap: float | None = None
    date_format: str | None = None
    _: KW_ONLY
    encoding: str = "utf-8"
    time_zone: str | None = None
    missing_values: str | float | Sequence[str | float] = ()
    decimal: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.id is not None and self.wide:
            raise SettingError("Pass id= for a long table or wide=True for a wide one, not both.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) is not None:
                check_choice(f"value of {name}", value, choices)
        for name in "time", "id", "date_format", "time_zone", "sheet":
            if not isinstance(value := getattr(self, name), str | None):
                raise SettingError(f"{name} must be a string, not {value!r}.")
        check_bool("wide", self.wide)
        check_positive("max_gap", None if self.max_gap == math.inf else self.max_gap)
        try:
            io.TextIOWrapper(io.BytesIO(), self.encoding)
        except LookupError, TypeError, ValueError:
            raise SettingError(
                f"Unknown encoding {self.encoding!r}. Examples are 'cp1252' and 'utf-16'."
            ) from None
        try:
            zoneinfo.ZoneInfo("UTC" if self.time_zone is None else self.time_zone)
        except LookupError, OSError, ValueError:
            raise SettingError(
                f"Unknown time_zone {self.time_zone!r}. Use an IANA name, such as 'Europe/Berlin'."
            ) from None

    @staticmethod
    def from_arguments(*arguments: Any, **options: Any) -> TableOptions:
        """Construct the options, and suggest a correction for a misspelt argument name."""
        for name in options:
            check_choice("argument", name, [field.name for field in fields(TableOptions)])
        return TableOptions(*arguments, **options)

    @property
    def returns_list(self) -> bool:
        return self.id is not None or self.wide or self.gaps is not None


def to_list(value: Any) -> list[Any]:
    """Return the items of an argument that accepts None, one value or several."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]
