"""The certificate authority of the clusters that tests start."""

import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def create_legacy_ca() -> trustme.CA:
    """Create a CA with no key usage extension, which kubectl accepts and strict X.509 rejects."""
    template = trustme.CA(key_type=trustme.KeyType.ECDSA)
    key_pem = template.private_key_pem.bytes()
    key = serialization.load_pem_private_key(key_pem, password=None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    original = x509.load_pem_x509_certificate(template.cert_pem.bytes())
    certificate = x509.CertificateBuilder(
        issuer_name=original.issuer,
        subject_name=original.subject,
        public_key=key.public_key(),
        serial_number=original.serial_number,
        not_valid_before=original.not_valid_before_utc,
        not_valid_after=original.not_valid_after_utc,
        extensions=[
            extension for extension in original.extensions if extension.oid != x509.KeyUsage.oid
        ],
    ).sign(key, hashes.SHA256())
    return trustme.CA.from_pem(certificate.public_bytes(serialization.Encoding.PEM), key_pem)
