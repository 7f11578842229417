"""The backend that runs a plan on NumPy, with Arrow for text."""
