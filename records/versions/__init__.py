"""A dataset's builds over time: opening, publishing, tagging, checking and removing them."""
