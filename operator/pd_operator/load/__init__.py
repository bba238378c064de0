"""Load for any OpenAI-compatible server: seeded requests, their timing, and a report of it."""
