"""Checks and describes a written build, and makes it the current one."""
