"""What is on disk: the manifest, its schema, and the tensor files."""
