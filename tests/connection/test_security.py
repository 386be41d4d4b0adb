"""The validation of `[kafka.security]`, and the tokens of Amazon MSK."""

import sys
from base64 import urlsafe_b64decode
from urllib.parse import parse_qs, urlsplit

import pytest
from support.secured import AWS_ENVIRONMENT, PASSWORD

from trimtab.connection.config_file import parse_security

MSK_SETTINGS = {"sasl": "aws-msk-iam", "aws_region": "eu-west-1"}
OAUTH_SETTINGS = {"sasl": "oauthbearer", "token_file": "token"}


@pytest.fixture(autouse=True)
def set_aws_environment(monkeypatch):
    for name, value in AWS_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def create_msk_token_provider():
    return parse_security(MSK_SETTINGS).build_client_options()["sasl_oauth_token_provider"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sasl": "aws-msk-iam"}, "aws_region must be set together"),
        ({"aws_region": "eu-west-1"}, "aws_region must be set together"),
        (MSK_SETTINGS | {"tls": False}, "needs TLS"),
        (MSK_SETTINGS | {"username": "a", "password_env": "B"}, "takes no username"),
        (MSK_SETTINGS | {"extensions": {"a": "b"}}, 'need sasl = "oauthbearer"'),
        (OAUTH_SETTINGS | {"extensions": {"auth": "b"}}, "not be 'auth'"),
        (OAUTH_SETTINGS | {"extensions": {"logical_cluster": "b"}}, "letters"),
        (OAUTH_SETTINGS | {"extensions": {"a": "b\x01c=d"}}, "printable ASCII"),
    ],
)
def test_invalid_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        parse_security(settings)


def test_an_msk_token_is_a_presigned_url_and_is_reused(monkeypatch):
    provider = create_msk_token_provider()
    token = provider.token()
    url = urlsafe_b64decode(token + "==").decode()
    (credential,) = parse_qs(urlsplit(url).query)["X-Amz-Credential"]
    assert credential.startswith("DUMMYKEY/")
    assert credential.endswith("/eu-west-1/kafka-cluster/aws4_request")
    assert PASSWORD not in url
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "OTHERDUMMYKEY")
    assert provider.token() == token
    assert create_msk_token_provider().token() != token


def test_missing_aws_credentials_are_named(monkeypatch):
    monkeypatch.setattr("botocore.session.Session.get_credentials", lambda _: None)
    with pytest.raises(ValueError, match="no AWS credentials were found"):
        create_msk_token_provider().token()


def test_a_missing_signer_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "aws_msk_iam_sasl_signer.MSKAuthTokenProvider", None)
    with pytest.raises(ValueError, match=r"trimtab-guard\[msk\]"):
        create_msk_token_provider()
