"""Explains why a service is not ready.

A check is a pure function of the observed state that returns a `Diagnosis` or None. Checks run from
the most specific to the least, and the first result becomes the Ready condition.
"""
