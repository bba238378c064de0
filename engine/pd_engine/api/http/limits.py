"""Every bound on what a client may send or make us keep.

The table in docs/http.md is generated from these values and their docstrings.
"""

KIB = 1024
MIB = 1024 * KIB

HEAD_BYTES = 64 * KIB
"""The request line and headers."""
BODY_BYTES = 8 * MIB
"""A request's body."""
ARRIVING_BYTES = 256 * MIB
"""The bodies of all requests that are not yet queued. Beyond this, large ones get `overloaded`."""
ARRIVING_SMALL_BYTES = 64 * MIB
"""What bodies of up to 64 KiB may add to that."""
PREPARING_REQUESTS = 1024
"""Requests that have arrived and are not yet queued."""
CONNECTIONS = 16384
"""Open connections, or five eighths of the hard limit on open files if that is less."""
WAITING_BYTES = 256 * MIB
"""The estimated memory of all queued requests. Beyond this, the queue counts as full."""
PRIORITY = 2**31 - 1
"""How far `priority` may be from 0."""
NESTING = 64
"""Levels of nested arrays and objects in a body."""
JSON_VALUES = 1_100_000
"""Values in a body, such as token ids."""
JSON_NODES = 200_000
"""Strings, arrays and objects in a body."""
MESSAGES = 8192
"""Messages in a chat."""
CHOICES = 128
"""Choices for each prompt, `n`."""
TOTAL_CHOICES = 512
"""`n` times the number of prompts."""
PROMPT_TOKENS = 4_000_000
"""The tokens of all the prompts of one request."""
ANSWER_BYTES = 256 * MIB
"""The estimated memory of one answer. A stream's tokens count only until they are sent."""
SMALL_ANSWER_BYTES = 4 * MIB
"""The memory that an answer may take without counting as large."""
ALL_ANSWERS_BYTES = 512 * MIB
"""The memory of all large answers. Beyond this, the largest gets `overloaded`."""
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
ANSWER_CHOICES = 8192
"""Entries in the `choice` of `structured_outputs`."""
METADATA = 16
"""Entries in a response's `metadata`."""
SCHEMA_BYTES = 256 * KIB
"""The total size of the JSON schemas that one answer must follow."""
SCHEMA_CPU_SECONDS = 0.75
"""The CPU time to compile those schemas."""
SCHEMA_MEMORY_BYTES = 1024 * MIB
"""The address space of the process that compiles them, on Linux."""
WAITING_SCHEMAS = 256
"""New schemas that wait to be compiled. Beyond this, only a tenant under its share may add one."""
RENDERED_CHARACTERS = 16 * MIB
"""The text that a chat template produces."""
TEMPLATE_CPU_SECONDS = 2
"""The CPU time that it takes."""
TOKENIZE_CHARACTERS = 1 * MIB
"""The text given to `/tokenize` or `count_tokens`, which need not fit the context."""
DETOKENIZE_BYTES = 16 * MIB
"""The text that `/detokenize` produces."""
TENANTS_FILE_BYTES = 256 * KIB
"""The tenants file."""
TENANTS = 1000
"""Tenants in it."""
TENANT_KEYS = 8
"""Keys of one tenant."""
TENANT_NAME_CHARACTERS = 64
"""A tenant's name."""
KEY_CHARACTERS = 1024
"""One of its keys."""
HEAD_SECONDS = 20
"""The time to send the request line and headers."""
BODY_SECONDS = 60
"""The time to send the body."""
DRAINING_IDLE_SECONDS = 1
"""The idle time of a kept-alive connection while the server drains."""
UNREAD_BYTES = 1 * MIB
"""What a stream holds for a client that has stopped reading, beyond the socket's buffers."""
UNREAD_SECONDS = 60
"""The time for which a client may stop reading."""
