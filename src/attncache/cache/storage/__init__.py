"""Local and S3 storage backends, streaming reads and local staging."""
