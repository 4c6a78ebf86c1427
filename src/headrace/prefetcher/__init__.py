"""Downloads what a rank will read next into the node's cache, from a process of its own.

    TRAINING PROCESS                                   PREFETCHER
    Prefetch ── readers, the order, progress ───────►  Planner ─► Reader.expect ─► the node's cache
    meter    ◄── counts, requests, warnings ─────────  Server

Nothing depends on it but speed: a reader downloads whatever it does not find in the cache. Start with `prefetch.py`.
"""
