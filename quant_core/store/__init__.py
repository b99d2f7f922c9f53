"""This package is the store, a disk cache of results that took long to make, keyed by a digest of their inputs."""
