"""Read an autograd graph, and draw it."""

from accumlab.graph.read import Graph, GraphNode, Saved, snapshot

__all__ = ["Graph", "GraphNode", "Saved", "snapshot"]
