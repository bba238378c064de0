"""The HTTP face of the coordinator: text in, text out, tokens in between."""
