"""The messages and types that the engine's processes share. Nothing here does I/O."""
