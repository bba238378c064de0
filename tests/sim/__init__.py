"""A deterministic simulator: the production cores on a virtual clock and network.

Replay a seed, with its timeline, by `python -m tests.sim SEED`.
"""
