"""Apache Kafka with TLS, client certificates, each SASL mechanism and ACLs, and an identity provider for it."""

import json
import os
import subprocess
import time
from base64 import b64encode, urlsafe_b64encode
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import override

import trustme
from cryptography.hazmat.primitives import serialization

from support.brokers import (
    BROKER_JARS,
    KAFKA_VERSION,
    Broker,
    download_maven_jars,
    find_free_port,
    start_jvm_broker,
    wait_for_broker,
)

PASSWORD = "correct-horse"
USERNAME, READER_USERNAME = "trimtab", "reader"
# Dummy credentials for the AWS signer. With these, the SDK reads no file and contacts no metadata service.
AWS_ENVIRONMENT = frozendict(
    AWS_ACCESS_KEY_ID="DUMMYKEY",
    AWS_SECRET_ACCESS_KEY=PASSWORD,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
)
_TOKEN_LIFETIME_SECONDS = 3_600
_SECURITY_PACKAGE = "org.apache.kafka.common.security"
_LOGIN_MODULES = frozendict(
    {
        "plain": f'plain.PlainLoginModule required user_{USERNAME}="{PASSWORD}" user_{READER_USERNAME}="{PASSWORD}";',
        "scram-sha-256": "scram.ScramLoginModule required;",
        "scram-sha-512": "scram.ScramLoginModule required;",
        "oauthbearer": 'oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";',
    }
)


@dataclass(frozen=True)
class SecuredBroker:
    plaintext_broker: Broker  # A listener with no security, whose clients are superusers.
    listener_addresses: dict[str, str]  # By listener: "tls", "mutual", "sasl" and "cloud".
    directory: Path  # It contains ca.pem, and the certificate and key of USERNAME.
    token_url: str


def create_token():
    """Return an unsigned JWT for USERNAME, which Kafka's default validator accepts."""
    now = int(time.time())
    header, claims = {"alg": "none"}, {"sub": USERNAME, "iat": now, "exp": now + _TOKEN_LIFETIME_SECONDS}
    return "".join(
        urlsafe_b64encode(json.dumps(section).encode()).decode().rstrip("=") + "." for section in (header, claims)
    )


class _IdentityProvider(BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"]))
        expected_header = "Basic " + b64encode(f"{USERNAME}:{PASSWORD}".encode()).decode()
        is_authenticated = self.headers["Authorization"] == expected_header
        self.send_response(200 if is_authenticated and b"grant_type=client_credentials" in form else 401)
        self.end_headers()
        body = {"access_token": create_token(), "expires_in": _TOKEN_LIFETIME_SECONDS} if is_authenticated else {}
        self.wfile.write(json.dumps(body).encode())

    @override
    def log_message(self, *_):
        pass


def _write_certificates(directory):
    """Write ca.pem, broker.pem with its key inside, and the client's certificate and encrypted key."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    for name, host, encryption in (
        ("broker", "127.0.0.1", serialization.NoEncryption()),
        (USERNAME, "client.invalid", serialization.BestAvailableEncryption(PASSWORD.encode())),
    ):
        certificate = authority.issue_cert(host, common_name=name)
        key = serialization.load_pem_private_key(certificate.private_key_pem.bytes(), None)
        key_pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
        certificate_pem = certificate.cert_chain_pems[0].bytes()
        (directory / f"{name}.key").write_bytes(key_pem)
        (directory / f"{name}.pem").write_bytes(key_pem + certificate_pem if name == "broker" else certificate_pem)


def _build_security_properties(directory, listener_addresses, base_properties):
    listeners = "".join(f",{name.upper()}://{address}" for name, address in listener_addresses.items())
    protocol_map = (
        base_properties["listener.security.protocol.map"] + ",TLS:SSL,MUTUAL:SSL,SASL:SASL_SSL,CLOUD:SASL_SSL"
    )
    jaas_properties = {
        f"listener.name.sasl.{mechanism}.sasl.jaas.config": f"{_SECURITY_PACKAGE}.{login_module}"
        for mechanism, login_module in _LOGIN_MODULES.items()
    }
    return jaas_properties | {
        "listeners": base_properties["listeners"] + listeners,
        "advertised.listeners": base_properties["advertised.listeners"] + listeners,
        "listener.security.protocol.map": protocol_map,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": directory / "broker.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": directory / "ca.pem",
        "listener.name.mutual.ssl.client.auth": "required",
        "ssl.principal.mapping.rules": "RULE:^.*CN=([^,]*).*$/$1/,DEFAULT",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
        "listener.name.cloud.sasl.enabled.mechanisms": "OAUTHBEARER",
        "listener.name.cloud.oauthbearer.sasl.jaas.config": f"{_SECURITY_PACKAGE}.{_LOGIN_MODULES['oauthbearer']}",
        "listener.name.cloud.oauthbearer.sasl.server.callback.handler.class": "CloudLoginValidator",
        # The broker closes a connection whose session has expired, as hosted clusters do.
        "listener.name.cloud.oauthbearer.connections.max.reauth.ms": 4_000,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "compression.type": "zstd",  # The guard's wheel has no zstd library, and must work with this default.
    }


def _compile_login_validator(directory):
    class_path = f"{download_maven_jars(KAFKA_VERSION, *BROKER_JARS)}/*"
    source_path = Path(__file__).with_name("CloudLoginValidator.java")
    subprocess.run(["javac", "-J-XX:TieredStopAtLevel=1", "-cp", class_path, "-d", directory, source_path], check=True)


@contextmanager
def start_secured_broker(directory):
    _compile_login_validator(directory)
    _write_certificates(directory)
    plaintext_port = find_free_port()
    plaintext_address = f"127.0.0.1:{plaintext_port}"
    listener_addresses = {name: f"127.0.0.1:{find_free_port()}" for name in ("tls", "mutual", "sasl", "cloud")}
    build_properties = partial(_build_security_properties, directory, listener_addresses)
    scram_arguments = [f"--add-scram=SCRAM-SHA-{bits}=[name={USERNAME},password={PASSWORD}]" for bits in (256, 512)]
    with (
        start_jvm_broker(plaintext_port, directory, build_properties, scram_arguments),
        ThreadingHTTPServer(("127.0.0.1", 0), _IdentityProvider) as identity_provider,
    ):
        Thread(target=identity_provider.serve_forever, daemon=True).start()
        wait_for_broker(plaintext_address)
        yield SecuredBroker(
            plaintext_broker=Broker(plaintext_address, "jvm"),
            listener_addresses=listener_addresses,
            directory=directory,
            token_url=f"http://127.0.0.1:{identity_provider.server_port}/token",
        )
        identity_provider.shutdown()
