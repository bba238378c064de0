"""Comparisons that `make bench` runs. docs/performance.md explains the method."""
