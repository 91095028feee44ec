"""A populated store of each kind and each format, which every later release must open whole."""
