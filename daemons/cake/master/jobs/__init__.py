"""Batch jobs: files of requests that run in the background and outlast the master."""
