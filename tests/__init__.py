import ml_dtypes  # noqa: F401  Teaches numpy the name "bfloat16".
