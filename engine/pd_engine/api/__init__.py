"""The coordinator's HTTP API: it takes text from clients and exchanges tokens with the coordinator.

`handler.py` follows one request from start to end. A dialect turns the JSON body into a
`GenerationRequest`, and `prepare.py` tokenizes that into one `EngineRequest` for each choice.
`choice_output.py` turns the tokens that come back into events, which the dialect's encoder writes out.

    http/      ports, connections, limits and keys
    dialects/  the JSON of each API that clients speak
    text/      the tokenizer, the chat template, stop strings and tool calls
    grammar/   structured output

`routes.py`, `admin.py`, `openapi.py` and `server.py` put those parts together.
"""
