"""Sessions over ZeroMQ. A session delivers every message in order, or it ends."""
