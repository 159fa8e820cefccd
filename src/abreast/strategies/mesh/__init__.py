"""Models that no rank holds whole: FSDP, tensor and pipeline parallelism on one named mesh."""
