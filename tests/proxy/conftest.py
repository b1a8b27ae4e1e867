import shutil

import pytest

from sidelight.proxy.launch import running
from testbed import certificates
from tests.proxy.mock_upstream import QUICK, MockUpstream


@pytest.fixture(scope="package")
def upstream():
    with MockUpstream() as server:
        yield server


@pytest.fixture(scope="package")
def proxy(upstream):
    """The real command, on a quick clock."""
    with running(upstream.url, *QUICK) as process:
        yield process


@pytest.fixture(scope="package")
def certificate(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("openssl is not on PATH")
    key, cert = certificates.certificate(tmp_path_factory.mktemp("tls"))
    return str(cert), str(key)
