"""The functions that the stages run: one module for each stage."""
