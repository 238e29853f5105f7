"""Read files, directories and archives into tables of unparsed cells."""
