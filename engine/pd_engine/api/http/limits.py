"""Every bound on what a client may send or make us keep. docs/http.md lists them from here."""

KIB = 1024
MIB = 1024 * KIB

HEAD_BYTES = 64 * KIB
"""The request line and headers."""
BODY_BYTES = 8 * MIB
"""A request's body."""
ARRIVING_BYTES = 256 * MIB
"""All the bodies that are arriving at one time. Past it, large ones get `overloaded`."""
NESTING = 64
"""Arrays and objects inside one another."""
JSON_VALUES = 1_100_000
"""Values in a body, such as token ids."""
JSON_NODES = 200_000
"""Strings, arrays and objects in a body."""
MESSAGES = 8192
"""Messages in a chat."""
CHOICES = 128
"""`n`."""
TOTAL_CHOICES = 512
"""`n` times the number of prompts."""
TOP_LOGPROBS = 20
"""Alternatives reported for each token."""
STOP_STRINGS = 64
"""Entries in `stop`."""
STOP_CHARACTERS = 512
"""The length of one stop string."""
STOP_TOKENS = 256
"""Entries in `stop_token_ids`."""
BIASED_TOKENS = 1024
"""Entries in `logit_bias`."""
TOOLS = 256
"""Entries in `tools`."""
SCHEMA_BYTES = 256 * KIB
"""The JSON schemas that one answer must follow, together."""
SCHEMA_CPU_SECONDS = 0.75
"""Compiling those schemas."""
SCHEMA_MEMORY_BYTES = 1024 * MIB
"""The address space of the process that compiles them, on Linux."""
RENDERED_CHARACTERS = 16 * MIB
"""What a chat template may produce."""
TOKENIZE_CHARACTERS = 1 * MIB
"""The text given to `/tokenize`, which need not fit the context."""
HEAD_SECONDS = 20
"""Sending the request line and headers."""
BODY_SECONDS = 60
"""Sending the body."""
IDLE_SECONDS = 75
"""A kept-alive connection between requests. Longer than load balancers keep theirs."""
PARTING_SECONDS = 1
"""The same, while the server drains."""
UNREAD_BYTES = 1 * MIB
"""What a stream may hold for a client that has fallen behind, beyond the socket's buffers."""
UNREAD_SECONDS = 60
"""How long a client may stay behind."""
