"""Jobs on Azurite, Microsoft's emulator of Blob Storage. `make test-azure` installs it and runs these."""

import base64
import json
import os
import ssl
import subprocess
import time
import urllib.request
from types import SimpleNamespace
from urllib.parse import parse_qsl, quote

import pytest
from test_batch import command
from test_clouds import certificate, check_a_whole_job, serving

from support.process import free_port, is_listening, run, wait_until

pytestmark = pytest.mark.azurite

KEY = base64.b64encode(b"a key for tests").decode()


def access_token():
    """Azurite checks a token's issuer, audience and times, and not its signature."""
    now = int(time.time())
    claims = {"iss": "https://sts.windows.net/tenant/", "aud": "https://storage.azure.com"}
    claims |= {"iat": now - 60, "nbf": now - 60, "exp": now + 3600}
    parts = [base64.urlsafe_b64encode(json.dumps(part).encode()).decode() for part in ({"alg": "RS256"}, claims, "")]
    return ".".join(part.rstrip("=") for part in parts)


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    """The endpoint of an account named team, and the file of its certificate."""
    folder, port = tmp_path_factory.mktemp("azurite"), free_port()
    tls = certificate(folder)
    line = f"{os.environ['AZURITE']}/node_modules/.bin/azurite-blob --blobHost 127.0.0.1 --blobPort {port} --silent"
    line += f" --disableTelemetry --inMemoryPersistence --oauth basic --cert {tls[0]} --key {tls[1]}"
    with subprocess.Popen(line.split(), cwd=folder, env=os.environ | {"AZURITE_ACCOUNTS": f"team:{KEY}"}) as server:
        try:
            wait_until(lambda: is_listening(port), "Azurite listens")
            yield f"https://127.0.0.1:{port}/team", tls[0]
        finally:
            server.kill()


def container(azurite, name):
    endpoint, trusted = azurite

    def call(method, path, body=None):
        headers = {"Authorization": f"Bearer {access_token()}", "x-ms-version": "2023-11-03"}
        headers |= {"x-ms-blob-type": "BlockBlob", "Content-Type": "application/octet-stream"}
        request = urllib.request.Request(f"{endpoint}/{name}{path}", body, headers, method=method)
        with urllib.request.urlopen(request, context=ssl.create_default_context(cafile=trusted)) as answer:
            return answer.read()

    call("PUT", "?restype=container")
    variables = {f"GLEANER_{purpose}_ENDPOINT": endpoint for purpose in ("MODEL", "INPUT", "OUTPUT")}
    return SimpleNamespace(
        put=lambda blob, body: call("PUT", f"/{quote(blob)}", body),
        get=lambda blob: call("GET", f"/{quote(blob)}"),
        variables=variables | {"SSL_CERT_FILE": str(trusted)},
    )


def test_a_job_runs_on_azure_with_a_secrets_key(azurite, tiny, tmp_path):
    store = container(azurite, "keyed")
    store.variables |= {f"GLEANER_{it}_AZURE_STORAGE_ACCOUNT_KEY": KEY + "\n" for it in ("MODEL", "INPUT", "OUTPUT")}
    store.variables |= {"AZURE_STORAGE_TOKEN": "shared, and wrong"}
    check_a_whole_job("az://keyed", store, tiny, tmp_path)

    wrong = base64.b64encode(b"a wrong key").decode()
    variables = store.variables | {"GLEANER_MODEL_AZURE_STORAGE_ACCOUNT_KEY": wrong}
    refused = run(
        *command("az://keyed/model", "az://keyed/in", "az://keyed/new", "--cache", tmp_path / "new"), **variables
    )
    assert refused.returncode == 1 and "cannot reach az://keyed/model" in refused.stderr and wrong not in refused.stderr


def test_a_job_runs_on_azure_with_aks_workload_identity(azurite, tiny, tmp_path):
    """The variables are those of pkg/webhook/consts.go in github.com/Azure/azure-workload-identity."""
    store, token = container(azurite, "federated"), tmp_path / "token"
    token.write_text("of-the-pod")

    def entra(request, body):
        form = dict(parse_qsl(body.decode()))
        asked = request.requestline.split()[1], form["client_id"], form["client_assertion"]
        grant = json.dumps({"access_token": access_token(), "expires_in": 3600}).encode()
        return (200, {}, grant) if asked == ("/tenant/oauth2/v2.0/token", "job", "of-the-pod") else (401, {}, b"")

    with serving(entra) as address:
        store.variables |= {"AZURE_CLIENT_ID": "job", "AZURE_TENANT_ID": "tenant"}
        store.variables |= {"AZURE_FEDERATED_TOKEN_FILE": str(token), "AZURE_AUTHORITY_HOST": f"http://{address}/"}
        check_a_whole_job("az://federated", store, tiny, tmp_path)
