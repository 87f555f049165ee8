"""Where waiting messages rest: in the broker, with an index that says which is next."""
