"""What all model descriptions share."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from pyccnn._validation import check_bool
from pyccnn.errors import SettingError


@dataclass(frozen=True)
class Model:
    """An immutable description of a model. It holds no parameters and no data."""

    def _check_flags(self) -> None:
        for setting in fields(self):
            if setting.type in (bool, bool | None):
                check_bool(setting.name, getattr(self, setting.name))

    def fill_defaults(self, **defaults: Any) -> Self:
        """Return a copy with `defaults` for the settings that are None."""
        return replace(self, **{k: v for k, v in defaults.items() if getattr(self, k, 0) is None})

    @property
    def sciml_requirement(self) -> str | None:
        """What the embedded engine lacks for this model, if anything."""
        return None


@dataclass(frozen=True)
class DiscreteModel(Model):
    """A model that steps from sample to sample of a regular record, with no solver."""

    def check_call(self, solver: object) -> None:
        if solver is not None:
            raise SettingError(
                f"{type(self).__name__} does not support solver=: it steps from sample to sample. "
                "Omit it."
            )
