"""Internal: streamed predictions, results on disk, the report, timing and profiling."""
