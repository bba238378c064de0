"""Runs the leader's commands on one device, in order, and reports. It decides nothing."""
