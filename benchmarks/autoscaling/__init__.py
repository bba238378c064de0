"""Simulated days of an 8B model on H100s, served by the production autoscaler, planner and cores."""
