# These are here, where `--help` can read them without importing pydantic.
DEFAULT_MODEL, DEFAULT_POLICY = "skyreels", "motioncache-slow"
