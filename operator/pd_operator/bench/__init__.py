"""Turns the answers of a `pdcluster bench` run into latencies, throughput and a plot."""
