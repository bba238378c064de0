"""The answers of `/v1/models`."""

from msgspec import Struct


class ModelCard(Struct, tag_field="object", tag="model"):
    id: str
    created: int
    owned_by: str


class ModelList(Struct, tag_field="object", tag="list"):
    data: list[ModelCard]


def model_card(name: str, created: int) -> ModelCard:
    return ModelCard(name, created, "pdcluster")


def model_list(names: list[str], created: int) -> ModelList:
    return ModelList([model_card(name, created) for name in names])
