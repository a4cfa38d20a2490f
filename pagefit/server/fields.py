"""Validation of a body's fields, the same for every protocol."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from pagefit.server.body import field_name
from pagefit.server.errors import ApiError, invalid, missing


def whole_number(value: Any) -> Any:
    """Some languages have no way to write 100 but 100.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(whole_number)]


class Fields(BaseModel):
    """A JSON object in which null means absent and unknown fields are ignored."""

    model_config = ConfigDict(strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it should be an object")
        return {name: value for name, value in given.items() if value is not None}

    @classmethod
    def read(cls, given: Any, *within: str | int) -> Self:
        """`within` is the object's place in the body."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise first_problem(error, within) from None


class Typed(Fields):
    """Read first, where the type decides which other fields an object has."""

    type: str


def first_problem(error: ValidationError, within: Sequence[str | int] = ()) -> ApiError:
    problem = error.errors(include_url=False, include_input=False)[0]
    param = field_name((*within, *problem["loc"]))
    if problem["type"] == "missing":
        return missing(param)
    cause = problem["msg"].removeprefix("Value error, ").replace(" after validation", "")
    return invalid(param, f"{cause[0].lower()}{cause[1:]}.")
