"""Clients for the built-in providers' APIs."""
