"""The machine's GPUs: what NVML says of them, who may use them, and whether their memory is back."""
