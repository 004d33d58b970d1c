"""Runs the client's graph, stopping for each encrypted layer."""
