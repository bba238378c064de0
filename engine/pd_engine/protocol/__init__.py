"""The words that the programs share. Nothing here does I/O."""
