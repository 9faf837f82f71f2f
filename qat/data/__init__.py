"""From users' files and hub data sets to rows of tokens on disk."""
