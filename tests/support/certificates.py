"""Certificates for 127.0.0.1, each from an authority of its own."""

import ssl

import trustme


def write_certificate(folder):
    """Writes tls.crt and tls.key, and returns a client's context that trusts only them."""
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    leaf.cert_chain_pems[0].write_to_path(folder / "tls.crt")
    leaf.private_key_pem.write_to_path(folder / "tls.key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    return context
