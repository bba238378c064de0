"""Runs the planner on Kubernetes. `build` makes the objects, and the other modules read and write."""
