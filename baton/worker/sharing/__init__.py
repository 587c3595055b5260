"""How a worker of any role gets KV that exists elsewhere, and gives its own.

peers        its links to the workers that it fetches from
lender       answering their reads
prefetcher   deciding to fetch a waiting sequence's prefix into the cache
fetches      doing so, from a peer or from disk
rates        how long such fetches have taken
disk_tier    writing the cache to disk behind the requests
"""
