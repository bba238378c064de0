"""Stock vLLM as a worker: a leader that speaks the session protocol, and HTTP to vLLM on loopback."""
