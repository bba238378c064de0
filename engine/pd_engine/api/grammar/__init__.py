"""Structured output: writes the grammar that an answer must follow, and checks that it compiles."""
