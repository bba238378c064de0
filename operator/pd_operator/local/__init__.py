"""Runs the planner on one machine for `pdcluster up`, with a process in place of each pod."""
