"""From a request's image parts to pixels."""
