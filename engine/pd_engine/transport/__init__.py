"""Moves KV bytes: decode ranks read them from prefill ranks."""
