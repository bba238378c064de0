"""Decides which worker gets a request, and what the client is told."""
