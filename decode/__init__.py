"""The decode role: reserves pages, has them filled, and generates."""
