"""What `exact=True` changes in an engine, so that no result depends on the layout."""
