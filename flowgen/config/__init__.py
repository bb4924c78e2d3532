DEFAULT_POLICY = "motioncache-slow"  # here, where `--help` can read it without importing pydantic
