"""Load for any OpenAI-compatible server, and what `bench` and `drill` make of its answers."""
