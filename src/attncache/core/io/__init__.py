"""File operations, hashes and downloads."""
