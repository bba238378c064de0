"""The layers that model families are built from. Each one shards and loads itself.

Only `loader.py` imports torch when it is imported. A rank builds its layers first to check the config
and the shape, and it refuses a bad one before the seconds that torch takes to import.
"""
