"""Reads weight files with large parallel reads.

A memory-mapped file is read one page fault at a time, which on NFS or FUSE is one small request
at a time. `prefetch` fills the page cache while the engine's imports run, and needs no torch.
`tensor_reader` reads the tensors themselves, so it is as fast when they do not fit in that cache.
`mapped_tensors` then copies any tensor that is still backed by a file.
"""
