"""Multimodal models that wrap a text model of a family, which then serves text by itself.

In these, an image only replaces some of the prompt's embeddings. So for text alone the wrapper
computes just what its text model does, and the vision tensors are never read.
"""

from dataclasses import replace

from pd_engine.checkpoint.options import Options

TEXT_PREFIX = "language_model."

WRAPPERS = {
    "gemma3": "Gemma3ForConditionalGeneration",
    "llama4": "Llama4ForConditionalGeneration",
    "llava": "LlavaForConditionalGeneration",
    "mistral3": "Mistral3ForConditionalGeneration",
}
"""The one entry that `architectures` may have, by `model_type`."""


def text_model(options: Options) -> Options | None:
    """Returns the options of the text model, or None if the config is not that of a wrapper."""
    kind = options.get("model_type", str)
    if kind not in WRAPPERS:
        return None
    options.only("architectures", [WRAPPERS[kind]])
    text, key = options.section("text_config"), "tie_word_embeddings"
    if kind == "llama4":
        return text
    if kind == "llava":
        tied = options.get(key, bool, False) | text.get(key, bool, False)
    else:
        tied = options.get(key, bool, True)
    return replace(text, fields={**text.fields, key: tied})
