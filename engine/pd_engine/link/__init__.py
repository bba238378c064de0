"""Sessions that are ordered or dead, carried by ZeroMQ."""
