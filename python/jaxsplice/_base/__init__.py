"""Small things that any folder may use: errors, files, locations, progress and the native extension."""
