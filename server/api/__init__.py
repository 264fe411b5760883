"""The HTTP routes. Each translates one API into the request lifecycle and out again."""
