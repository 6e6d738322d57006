"""The deploy script against a mock of AWS on loopback, and SageMaker's contract for a container."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from argparse import Namespace

import pytest

from tests.support.containers import LONG, Container
from tests.support.deployments import save_llama
from tests.support.hosts import inferentia_host
from tests.support.streams import events
from tests.support.tools import ROOT

pytestmark = pytest.mark.deploy

CREATE = "create chat --image shardline-cpu --role arn:aws:iam::123456789012:role/serve"


@pytest.fixture
def aws(monkeypatch):
    import boto3
    from moto.server import ThreadedMotoServer

    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-west-2",
        **dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "mock"),
        **dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull),
    }.items():
        monkeypatch.setenv(name, value)
    client = boto3.Session().client("sagemaker")
    yield client
    try:
        assert script("delete chat").returncode == 0
        assert not client.list_models()["Models"] + client.list_endpoints()["Endpoints"]
    finally:
        server.stop()


def script(words, **env):
    command = [sys.executable, ROOT / "deploy/sagemaker/endpoint.py", *words.split()]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=90)


def test_the_script_puts_a_hub_model_in_service_and_shows_no_token(aws):
    flags = "--instance ml.inf1.xlarge --model team/model --env HF_TOKEN --env A=b=c"
    done = script(f"{CREATE} {flags}", HF_TOKEN="hf_secret")
    assert done.returncode == 0, done.stderr
    assert "hf_secret" not in done.stdout + done.stderr
    env = aws.describe_model(ModelName="chat")["PrimaryContainer"]["Environment"]
    assert env == {"HF_MODEL_ID": "team/model", "HF_TOKEN": "hf_secret", "A": "b=c"}
    (variant,) = aws.describe_endpoint_config(EndpointConfigName="chat")["ProductionVariants"]
    assert variant["ContainerStartupHealthCheckTimeoutInSeconds"] == 3600
    assert aws.describe_endpoint(EndpointName="chat")["EndpointStatus"] == "InService"


def test_a_refusal_by_aws_is_one_line_and_what_was_made_can_be_deleted(aws):
    done = script(f"{CREATE} --instance inf2.typo --model team/model")
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "inf2.typo" in done.stderr


def test_the_container_that_the_script_asks_for_keeps_the_contract(
    aws, host, scripted_model, tmp_path
):
    script(f"{CREATE} --instance ml.c5.xlarge --model s3://models/chat --env MAX_BATCH_SIZE=4")
    asked = aws.describe_model(ModelName="chat")["PrimaryContainer"]
    assert asked["ModelDataSource"]["S3DataSource"]["S3Uri"] == "s3://models/chat/"
    mounts = {"/opt/ml/model": scripted_model, "/tmp": tmp_path}
    with Container(host, asked["Image"], ["serve"], asked["Environment"], mounts) as server:

        def ping(body=None):
            return server.call(8080, "/ping", body, timeout=(0.25, 2)).status_code

        server.wait_for_log("Listening on http")
        server.wait_for(lambda: ping() == 200)
        headers = {"X-Amzn-SageMaker-Custom-Attributes": "unknown"}
        reply = server.call(8080, "/invocations", {"inputs": " red"}, headers=headers)
        assert reply.json() == [{"generated_text": " red green blue"}]

        endless = {"inputs": "x", "parameters": {"max_new_tokens": 130_000}, "stream": True}
        finite, cut = (
            server.call(8080, "/invocations", body, stream=True)
            for body in (LONG | {"stream": True}, endless)
        )
        assert finite.headers["Transfer-Encoding"] == "chunked"
        assert ping() == ping({}) == 200
        server.terminate()
        assert server.popen.wait(30) == 0  # when SIGKILL would come
        assert events(finite)[-1]["generated_text"] == "x" * 1501
        assert "shut down" in json.dumps(events(cut)[-1])


def asked_of_aws(aws, instance, **options):
    """Moto knows few instance types and no failure, so these answers are botocore's stubs."""
    from botocore.stub import Stubber

    create, sent = runpy.run_path(str(ROOT / "deploy/sagemaker/endpoint.py"))["create"], {}
    aws.meta.events.register("provide-client-params.*.*", lambda params, **_: sent.update(params))
    arn = "arn:aws:iam::123456789012:role/serve"
    given = {"name": "chat", "image": "i", "role": arn, "env": [], "instance": instance}
    given |= {"model": "s3://models/chat.tar.gz", "ami_version": None, "cache": None}
    failed = {"EndpointName": "chat", "EndpointArn": arn, "EndpointStatus": "Failed"}
    failed |= {"CreationTime": 0, "LastModifiedTime": 0, "FailureReason": "No capacity."}
    with Stubber(aws) as stubs:
        stubs.add_response("create_model", {"ModelArn": arn})
        stubs.add_response("create_endpoint_config", {"EndpointConfigArn": arn})
        stubs.add_response("create_endpoint", {"EndpointArn": arn})
        stubs.add_response("describe_endpoint", failed)
        with pytest.raises(SystemExit, match="chat did not start: No capacity"):
            create(aws, Namespace(**given | options))
    return sent["PrimaryContainer"], sent["ProductionVariants"][0]


def test_inf2_gets_a_disk_and_a_failed_start_gives_its_reason(aws):
    container, variant = asked_of_aws(aws, "ml.inf2.48xlarge")
    assert variant["VolumeSizeInGB"] == 512
    assert container["ModelDataSource"]["S3DataSource"]["CompressionType"] == "Gzip"


def test_each_instance_gets_the_host_whose_driver_our_images_need(aws):
    """botocore checks no enum, so its model is read here, with what it says of each host."""
    field = aws.meta.service_model.shape_for("ProductionVariant").members["InferenceAmiVersion"]
    hosts = dict(re.findall(r"<dt>(.*?)</dt>(.*?)</dd>", field.documentation))
    for needed, families in {
        "Neuron driver version: 2.19": "inf2 trn1 trn1n",
        "CUDA version: 13": "g4dn g5 g6e p4d p5en",
    }.items():
        for family in families.split():
            asked = asked_of_aws(aws, f"ml.{family}.48xlarge")[1]["InferenceAmiVersion"]
            assert asked in field.enum
            assert needed in hosts[asked]
    for family in "c5", "m6g", "inf1", "p3":
        assert "InferenceAmiVersion" not in asked_of_aws(aws, f"ml.{family}.2xlarge")[1]
    own = asked_of_aws(aws, "ml.g5.xlarge", ami_version=field.enum[0])[1]
    assert own["InferenceAmiVersion"] == field.enum[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model team/model --cache cache", "--model must be in S3"),
        ("--model s3://models/chat --cache s3://models/cache", "not a path inside the model"),
        ("--model s3://models/chat --cache ../cache", "not a path inside the model"),
    ],
)
def test_a_cache_that_the_container_could_not_see_is_refused(aws, flags, message):
    done = script(f"{CREATE} --instance ml.c5.xlarge {flags}")
    assert done.returncode
    assert message in done.stderr
    assert not aws.list_models()["Models"]


def test_a_cache_in_the_models_archive_spares_the_endpoint_its_compiling(aws, host, tmp_path):
    env = inferentia_host(tmp_path / "host", "inf2.xlarge", "neuron-legacy")
    env |= {"MAX_BATCH_SIZE": "1", "MAX_TOTAL_TOKENS": "64"}
    save_llama(tmp_path / "made", 4, 4, hidden_size=16)
    (tmp_path / "tmp").mkdir()
    mounts = {"/tmp": tmp_path / "tmp", str(tmp_path / "host"): tmp_path / "host"}
    words = "compile --model-id /model --cache-dir /model/cache".split()
    made = {"/model": tmp_path / "made"}
    with Container(host, "neuron-legacy", words, env, mounts | made) as job:
        assert job.wait_for_exit() == 0
    archive = shutil.make_archive(tmp_path / "model", "gztar", tmp_path / "made")
    subprocess.run(
        ["tar", "--extract", "--one-top-level", "--file", archive], cwd=tmp_path, check=True
    )

    env |= asked_of_aws(aws, "ml.inf2.xlarge", cache="cache")[0]["Environment"]
    mounts["/opt/ml/model"] = tmp_path / "model"
    with Container(host, "neuron-legacy", ["serve"], env, mounts) as server:
        server.wait_for(lambda: server.status(8080, "/ping") == 200)
        body = {"inputs": "x", "parameters": {"max_new_tokens": 2}}
        assert server.call(8080, "/invocations", body).status_code == 200
        assert "from the cache" in server.log
        assert "compiling" not in server.log.lower()
