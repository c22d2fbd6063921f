"""Access control: authentication, rate limits and CSRF protection.

Authenticator maps an API key to a Caller, and decides whether the key may be forwarded. Each key
has a RateLimiter built on token buckets. SharedLimits synchronizes these between gateway pods, so
that a limit applies to the service as a whole without an external store.
"""
