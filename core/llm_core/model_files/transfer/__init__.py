"""Downloads a model from a store in parallel ranges, through the node cache if there is one.

`downloader` is the entry point.
"""
