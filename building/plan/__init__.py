"""What a build decides between its passes, and the states that it goes through."""
