"""Generates requests for any OpenAI-compatible server, sends them and records the answers."""
