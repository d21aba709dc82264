"""Times each op against its peers and against a plain copy of the same bytes."""
