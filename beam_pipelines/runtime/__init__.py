"""Runs a build's stages: on the local engine, on Flink and on Dataflow."""
