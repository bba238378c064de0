"""What the coordinator must know of a model. It gets this from a leader, and never opens a model."""

import msgspec


class Assets(msgspec.Struct, frozen=True):
    vocab_size: int
    """The rows of the embedding. Every token id is below it."""
    files: dict[str, bytes]
    """Those that the model has of `config.json`, `generation_config.json`, `tokenizer.json`,
    `tokenizer_config.json`, `special_tokens_map.json` and `chat_template.jinja`."""
