import os


def get_platform_target(compiler_args=None):
    """The real one reads the instance's name from /sys, which STAND_IN_NO_INSTANCE hides."""
    if "--target" in (compiler_args or ()):
        return compiler_args[compiler_args.index("--target") + 1]
    if "STAND_IN_NO_INSTANCE" in os.environ:
        raise RuntimeError("Unable to read platform target")
    return "inf2"
