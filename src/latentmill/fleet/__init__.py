"""Sharing a plan among several processes, whether they run on this machine or on Prefect's workers."""
