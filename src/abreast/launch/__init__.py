"""Starting ranks, finding the job that a process is in, and ending it when a rank fails."""
