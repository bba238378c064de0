"""The arithmetic of a step, in three implementations of one interface."""
