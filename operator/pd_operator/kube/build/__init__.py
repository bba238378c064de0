"""Pure functions from a spec to Kubernetes objects. Nothing here talks to a server."""
