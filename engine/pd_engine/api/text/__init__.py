"""Text to tokens and back: the tokenizer, the chat template, reasoning, stops and tool calls."""
