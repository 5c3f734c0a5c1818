"""Running a model on a device: batching, executors and precision."""
