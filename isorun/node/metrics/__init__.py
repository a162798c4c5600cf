"""Reading a run's metrics from its metrics file, its log and TensorBoard."""
