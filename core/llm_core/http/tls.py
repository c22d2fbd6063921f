"""TLS verification of a Kubernetes API server."""

import ssl


def disable_strict_verification(context: ssl.SSLContext) -> ssl.SSLContext:
    """Accept the CAs that kubectl accepts. The chain, dates and host name are still verified.

    From Python 3.13, a default context requires RFC 5280's extensions, such as key usage and key
    identifiers. The CAs of many clusters lack them, and cannot be replaced without downtime.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context
