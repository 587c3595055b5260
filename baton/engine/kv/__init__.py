"""KV pages: who holds which, what is cached, and where their bytes are. Start at `manager.py`.

manager      all that the scheduler and the workers ask of KV
allocator    takes pages, and evicts cached ones to do so
pool         which pages are free, held or cached
tables       which pages a sequence needs, with or without a sliding window
cache/       the prefix cache, its checkpoints and its lower tiers
hisparse/    device buffers, for a pool that lies on the host
layout       the shape of a page, from what a model's layers declare
recurrent    how a recurrent state lies in pages
store/       the pool's bytes on one rank
"""
