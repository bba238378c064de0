"""The engine: a coordinator that talks to clients, and workers made of a leader and its ranks."""
