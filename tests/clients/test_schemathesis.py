"""Generated requests, valid and not, against the server's own OpenAPI document."""

import re
import subprocess
import sys

import pytest

from tests.support.processes import Http

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"


@pytest.mark.clients
@pytest.mark.timeout(900)
def test_schemathesis_finds_no_5xx_and_no_reply_that_is_not_described(tiny_model, tmp_path):
    with Http("serve", "--model-id", tiny_model, "--max-total-tokens", 96) as server:
        url = server.ready().url
        operations = sum(map(len, server.get("/api-doc/openapi.json").json()["paths"].values()))
        run = subprocess.run(
            [
                *(sys.executable, "-m", "schemathesis.cli", "run", f"{url}/api-doc/openapi.json"),
                f"--checks={CHECKS},response_schema_conformance",
                "--phases=examples,coverage,fuzzing",
                "--mode=all",
                "--seed=1",
                "--max-examples=25",
                "--generation-database=none",
                "--suppress-health-check=all",
                "--request-timeout=60",
                "--no-color",
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=800,
        )
        print(run.stdout, run.stderr)
        assert run.returncode == 0
        assert re.search(rf"Tested: {operations}\b", run.stdout)
        assert "Traceback" not in server.log
