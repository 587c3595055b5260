"""Baton, a disaggregated LLM server. This package is its only public import."""

from baton.cluster import Cluster, ClusterError

__version__ = "0.1.0"
__all__ = ["Cluster", "ClusterError", "__version__"]
