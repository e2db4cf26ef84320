import asyncio
import shutil
import ssl
import subprocess

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from stallwatch.schedulers.kubernetes import api
from stallwatch.settings.kubernetes import KubernetesSettings


def certify(folder):
    openssl = shutil.which("openssl") or pytest.skip("needs openssl, to make a certificate")
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out ca.crt"
    command = [openssl, *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


@pytest.fixture
def call(tmp_path, monkeypatch):
    monkeypatch.setattr(api, "DEADLINE_S", 120)
    certify(tmp_path)
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.crt", tmp_path / "key")

    async def serve_one(answer):
        async def handle(request):
            return answer(request)

        server = RawTestServer(handle, host="127.0.0.1")
        await server.start_server(ssl=tls)
        try:
            settings = KubernetesSettings(api_server=f"https://127.0.0.1:{server.port}/", credentials=tmp_path)
            return await api.Api(settings).call("GET", "/api")
        finally:
            await server.close()

    return lambda answer: asyncio.run(serve_one(answer))


def test_it_shows_the_token(call):
    shown = call(lambda request: web.json_response({request.path: request.headers["Authorization"]}))
    assert shown == {"/api": "Bearer secret"}


@pytest.mark.parametrize(
    ("reply", "complaint", "is_temporary"),
    [
        ({"status": 403, "text": '{"message": "pods is forbidden"}'}, "403 pods is forbidden", False),
        ({"status": 502, "text": "<html>"}, "502", True),
        ({"status": 302, "headers": {"Location": "/elsewhere"}}, "302", False),
        ({"text": "[" * 100_000}, "not a JSON object", True),
        ({"body": bytes(api.MAX_REPLY_BYTES + 1)}, "over 16 MB", True),
    ],
)
def test_a_bad_reply_is_a_clear_error(call, reply, complaint, is_temporary):
    with pytest.raises(api.ApiError, match=complaint) as raised:
        call(lambda _: web.Response(**reply))
    assert raised.value.is_temporary == is_temporary


def test_a_server_with_another_certificate_gets_nothing_and_a_missing_token_is_named(call, tmp_path):
    certify(tmp_path)
    with pytest.raises(api.ApiError, match="CERTIFICATE_VERIFY_FAILED"):
        call(lambda _: web.json_response({}))
    (tmp_path / "token").unlink()
    with pytest.raises(api.ApiError, match="cannot use the token"):
        call(lambda _: web.json_response({}))
