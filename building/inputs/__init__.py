"""All that is settled before a row is read: the request, and the files that it names."""
