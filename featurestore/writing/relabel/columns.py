from featurestore.writing.label_table import holds_states as holds_states
