"""The JSON that a coordinator serves on its admin port, defined once for both sides.

The engine fills these types, and the operator, the CLI and the dashboard read them. The two sides may
be of different releases, so a reader ignores unknown fields and every new field needs a default.
"""
