"""Finding, fetching, reading and fingerprinting the files of a model."""
