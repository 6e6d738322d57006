"""Real certificates, in files, and the flags and channels that use them."""

import grpc
import trustme


class Authority:
    def __init__(self, folder):
        self._ca, self._folder = trustme.CA(), folder
        self.path = folder / "ca"
        self._ca.cert_pem.write_to_path(self.path)

    def issue(self, name):
        """The paths of a certificate and its key."""
        cert, key = self._folder / f"{name}.pem", self._folder / f"{name}.key"
        if not cert.exists():
            leaf = self._ca.issue_cert(name)
            leaf.cert_chain_pems[0].write_to_path(cert)
            leaf.private_key_pem.write_to_path(key)
        return cert, key

    def shard_flags(self, name):
        cert, key = self.issue(name)
        return "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", self.path

    def caller_flags(self, name):
        cert, key = self.issue(name)
        return "--shard-tls-ca", self.path, "--shard-tls-cert", cert, "--shard-tls-key", key

    def channel(self, address, shard_name, own_name):
        cert, key = self.issue(own_name)
        credentials = grpc.ssl_channel_credentials(
            *(p.read_bytes() for p in (self.path, key, cert))
        )
        options = [("grpc.ssl_target_name_override", shard_name), ("grpc.enable_http_proxy", 0)]
        return grpc.secure_channel(address, credentials, options)
