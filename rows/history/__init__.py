"""`history`: features of each entity's earlier rows."""
