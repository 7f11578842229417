"""Which stored rows `delete` is about, and the passes that remove them."""
