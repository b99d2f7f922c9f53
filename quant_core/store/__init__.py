"""The store: results that took long to make, kept in files and found again by a digest of their inputs."""
