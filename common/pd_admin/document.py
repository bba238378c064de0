"""The base class for JSON documents, which have camelCase keys and snake_case attributes."""

from typing import Any

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Document(BaseModel):
    """JSON that a program wrote. Unknown fields are ignored, since that program may be newer."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        frozen=True,
        defer_build=True,
    )

    def to_json(self) -> dict[str, Any]:
        """Leaves out fields that are None. `model_dump` keeps them, as the admin port does."""
        return self.model_dump(mode="json", exclude_none=True)
