"""Raw data in the forms that passes run over. Nothing here knows of privacy."""
