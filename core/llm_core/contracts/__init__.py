"""Ports, paths, headers and records that processes exchange.

Model pods keep their image when the operator and the routers are upgraded, so the two sides of a
contract may be different releases. Wire names therefore never change: where an attribute has
another name, `field(name=...)` gives the wire name.
"""
