"""The flex role: both halves over one scheduler, one pool and one copy of the weights.

Routers choose what it does for each request. What it adds to the halves is here: `pacing` keeps its
prompts from stalling its streams, and `role` keeps two such workers from waiting on each other.
"""
