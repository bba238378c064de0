"""Sends the load of `pdcluster bench`, and turns its answers into figures and a plot."""
