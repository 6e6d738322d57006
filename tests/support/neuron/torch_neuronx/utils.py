def get_platform_target():
    return "inf2"
