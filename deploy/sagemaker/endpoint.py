"""Create a SageMaker endpoint that runs a Shardline image, or delete one. Needs boto3."""

import argparse
import os
import re
import sys
from pathlib import PurePosixPath
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError, ClientError, WaiterError

START_TIMEOUT_S = 3600  # SageMaker's most; its default of 8 minutes is too short to compile in
POLL_S = 30
MODEL_FOLDER = PurePosixPath("/opt/ml/model")  # read-only, and the image's default model
# By instance type. The default hosts' drivers are too old for our Neuron runtime and for CUDA 13,
# which has dropped the GPUs of p2 and p3.
AMI_VERSIONS = {
    r"ml\.(inf2|trn)": "al2-ami-sagemaker-inference-neuron-2",
    r"ml\.(g\d|p[4-9])": "al2023-ami-sagemaker-inference-gpu-4-1",
}


def create(sagemaker: Any, options: argparse.Namespace) -> None:
    name, environment = options.name, dict(options.env)
    container: dict[str, Any] = {"Image": options.image, "Environment": environment}
    if options.cache:
        if not options.model.startswith("s3://"):
            sys.exit("--cache is a folder inside the model, so --model must be in S3.")
        environment["SHARDLINE_CACHE_DIR"] = str(MODEL_FOLDER / options.cache)
    if options.model.startswith("s3://"):
        is_archive = options.model.endswith(".tar.gz")
        container["ModelDataSource"] = {
            "S3DataSource": {
                "S3Uri": options.model if is_archive else options.model.rstrip("/") + "/",
                "S3DataType": "S3Object" if is_archive else "S3Prefix",
                "CompressionType": "Gzip" if is_archive else "None",
            }
        }
    else:
        environment["HF_MODEL_ID"] = options.model
    variant = {
        "VariantName": "shardline",
        "ModelName": name,
        "InstanceType": options.instance,
        "InitialInstanceCount": 1,
        "ModelDataDownloadTimeoutInSeconds": START_TIMEOUT_S,
        "ContainerStartupHealthCheckTimeoutInSeconds": START_TIMEOUT_S,
    }
    if options.instance.startswith("ml.inf2."):  # these have no disk of their own
        variant["VolumeSizeInGB"] = 512
    suited = (ami for types, ami in AMI_VERSIONS.items() if re.match(types, options.instance))
    if ami_version := options.ami_version or next(suited, None):
        variant["InferenceAmiVersion"] = ami_version

    sagemaker.create_model(
        ModelName=name, ExecutionRoleArn=options.role, PrimaryContainer=container
    )
    sagemaker.create_endpoint_config(EndpointConfigName=name, ProductionVariants=[variant])
    sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=name)
    print(f"Starting {name}. Its log is /aws/sagemaker/Endpoints/{name} in CloudWatch.", flush=True)
    try:
        sagemaker.get_waiter("endpoint_in_service").wait(
            EndpointName=name,
            WaiterConfig={"Delay": POLL_S, "MaxAttempts": 3 * START_TIMEOUT_S // POLL_S},
        )
    except WaiterError as error:
        reason = error.last_response.get("FailureReason", error)
        sys.exit(f"{name} did not start: {reason}\nRead its log, then `delete {name}`.")
    print(f"{name} is in service, and is billed until you `delete {name}`.")


def delete(sagemaker: Any, options: argparse.Namespace) -> None:
    """Whichever parts exist, since `create` may have stopped halfway."""
    for remove, key in (
        (sagemaker.delete_endpoint, "EndpointName"),
        (sagemaker.delete_endpoint_config, "EndpointConfigName"),
        (sagemaker.delete_model, "ModelName"),
    ):
        try:
            remove(**{key: options.name})
            print(f"Deleted {key.removesuffix('Name')} {options.name}.")
        except ClientError as error:
            if "Could not find" not in str(error):
                raise
            print(f"There is no {key.removesuffix('Name')} {options.name}.")


def variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise argparse.ArgumentTypeError(f"{name} is not set. Export it, or give {name}=VALUE.")
    return name, value if has_value else os.environ[name]


def inner_folder(text: str) -> PurePosixPath:
    folder = PurePosixPath(text)
    if folder.is_absolute() or ".." in folder.parts or "://" in text:
        raise argparse.ArgumentTypeError(f"{text} is not a path inside the model, such as `cache`.")
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    new, old = commands.add_parser("create"), commands.add_parser("delete")
    for command, run in (new, create), (old, delete):
        command.add_argument("name", help="Of the endpoint, its configuration and its model")
        command.set_defaults(run=run)
    new.add_argument("--image", required=True, help="A Shardline image in your ECR registry")
    new.add_argument("--role", required=True, help="The ARN of a SageMaker execution role")
    new.add_argument("--model", required=True, help="A Hub id, or an s3:// folder or .tar.gz")
    new.add_argument("--instance", required=True, help="Such as ml.inf2.48xlarge")
    new.add_argument("--ami-version", help="An InferenceAmiVersion; by default, one that suits")
    new.add_argument(
        "--cache", type=inner_folder, help="The folder in the model that `shardline compile` filled"
    )
    new.add_argument(
        "--env",
        type=variable,
        action="append",
        default=[],
        metavar="NAME[=VALUE]",
        help="A variable for Shardline. A name alone passes on this shell's value",
    )
    options = parser.parse_args()
    try:
        options.run(boto3.client("sagemaker"), options)
    except (BotoCoreError, ClientError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
