"""What a coordinator needs of a model. It gets this from a leader, and never opens the model."""

import msgspec


class Assets(msgspec.Struct, frozen=True):
    vocab_size: int
    """The number of rows in the embedding. Every token id is below it."""
    files: dict[str, bytes]
    """By name, whichever the model has of `config.json`, `generation_config.json`, `tokenizer.json`,
    `tokenizer_config.json`, `special_tokens_map.json` and `chat_template.jinja`."""
