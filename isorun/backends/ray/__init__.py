"""`ray`: the GPUs of a running Ray cluster."""
