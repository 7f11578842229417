"""The backend that runs a plan as TensorFlow operations, eagerly or in a graph."""
