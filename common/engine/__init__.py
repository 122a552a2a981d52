"""Internal: launching, backends, updates, loading, checkpoints and the output folder."""
