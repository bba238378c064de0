"""The HTTP server: its ports, connections, limits and keys. It knows no dialect."""
